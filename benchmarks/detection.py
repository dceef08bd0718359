"""Detection quality: every one-pass classifier detector in every setting."""

from statistics import mean

from settings import TUNING, UNTUNED

import shiftguard as sg

from common import arguments, show

TOKEN_DETECTORS = {"ap-ood", "perplexity", "entropy"}


def aurocs(setting):
    detectors = [
        name
        for name in sg.detectors.names()
        if name not in TOKEN_DETECTORS and not sg.detectors.registry.create(name).extra_passes
    ]
    result = sg.compare(
        setting.model,
        setting.held_out,
        setting.unknown,
        train=setting.train,
        detectors=[*detectors, sg.detectors.Fold(alpha=0.2), sg.detectors.GradPCA("sum")],
        batch_size=2048,
    )
    return {x.detector: 100 * x.metrics["auroc"].value for x in result.standings}


def report(title, results):
    best = [max(x for name, x in result.items() if name != "auto") for result in results.values()]
    rows = []
    for name in {name for result in results.values() for name in result}:
        values = [result.get(name) for result in results.values()]
        cells = ["refused" if x is None else f"{x:.1f}" for x in values]
        if None in values:
            rows.append((0, name, *cells, "", ""))
        else:
            gap = min(x - top for x, top in zip(values, best, strict=True))
            rows.append((mean(values), name, *cells, f"{mean(values):.1f}", f"{gap:+.1f}"))
    hindsight = ("best single, with hindsight", *(f"{x:.1f}" for x in [*best, mean(best)]), "")
    rows.sort(key=lambda row: (-row[0], row[1]))
    show(title, ["AUROC", *results, "Mean", "Worst gap"], [hindsight, *(row[1:] for row in rows)])


if __name__ == "__main__":
    groups = {"tuning": TUNING, "untuned": UNTUNED}
    options = arguments(__doc__, groups)
    for group in options.only:
        report(group, {name: aurocs(build(options.data)) for name, build in groups[group].items()})
