from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

if TYPE_CHECKING:
    from shiftguard.evaluation.digits import Digits
    from shiftguard.guard.guard import Guard


def demo(
    output: Annotated[
        Path | None, Option("--output", "-o", help="A new folder for guard, verdicts and report.")
    ] = None,
    report: Annotated[Path | None, Option(help="A page of charts to write: FILE.html.")] = None,
) -> None:
    """Flag unseen digits, and adapt a small network to fog."""
    from shiftguard.cli import display
    from shiftguard.cli.writers import page_writer, table_writer
    from shiftguard.core import progress
    from shiftguard.errors import require
    from shiftguard.evaluation.digits import fog, split_digits, trained_network
    from shiftguard.guard.guard import Guard

    require(
        output is None or not output.exists() or (output.is_dir() and not any(output.iterdir())),
        f"{output} is already in use. Choose a new folder.",
    )
    digits = split_digits()
    images, labels = digits.test
    with progress.showing(), progress.task("Training a small network on the digits 0 to 6"):
        network = trained_network(*digits.train)

    display.say("1. A network that knows the digits 0 to 6 meets 7, 8 and 9", "bold")
    guard = Guard(network).fit(digits.held_out)
    verdicts = {"Digits 0 to 6": guard(images), "Digits 7 to 9": guard(digits.unknown)}
    display.table(
        ("Inputs", "Rows", "The network's confidence", "Flagged as unknown"),
        [
            (name, len(x), f"{x.confidence.mean():.0%}", f"{x.unknown.float().mean():.1%}")
            for name, x in verdicts.items()
            if x.confidence is not None and x.unknown is not None
        ],
    )

    display.say("2. The digits that it knows are seen through fog", "bold")
    adaptive = Guard(network, adapter="auto").fit(digits.held_out)
    runs = {
        "Clear": guard(images),
        "Foggy": guard(fog(images)),
        "Foggy, adapted without labels": adaptive(fog(images)),
    }
    display.table(
        ("Inputs", "Accuracy"),
        [
            (name, f"{labels.eq(x.label).float().mean():.1%}")
            for name, x in runs.items()
            if x.label is not None
        ],
    )
    guard.reset()  # the fog has raised its drift alarm, which the report would show
    if output:
        guard.save(output / "guard")
        with table_writer(output / "verdicts.csv") as write:
            write(verdicts["Digits 7 to 9"].columns())
        display.say(f"Wrote the guard and its verdicts to {output}")
    report = report or (output / "report.html" if output else None)
    with page_writer(report) as write_page:
        if write_page:
            write_page(_report(guard, digits))
            display.say(f"Wrote a report to {report}")
    display.say("Next, your own model: shiftguard fit MODEL HELD_OUT -o GUARD")


def _report(guard: "Guard", digits: "Digits") -> str:
    """Of a stream in whose second half every third digit is one that the network never saw."""
    import torch

    from shiftguard.report import CheckReport

    calm, known = digits.test[0].tensor_split([256])
    triples = zip(known[::2], known[1::2], digits.unknown, strict=False)
    stream = torch.cat([calm, *map(torch.stack, triples)])
    page = CheckReport(guard, stream, f"the digits 0 to 6, joined by 7 to 9 from row {len(calm)}")
    for verdict in guard.stream(stream):
        page.add(verdict)
    return page.html()
