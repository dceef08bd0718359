"""Off-topic requests behind on-topic sentences, whole conversations, and given responses."""

import json
import random
import statistics

from text_settings import T5, foreign_span, summarisation

import shiftguard as sg
from shiftguard.core.stats.ranks import auroc

from common import MINILM, by_name, run_parts, show, table

SEEDS = (0, 1, 2)
IN_FRONT = (0, 1, 2, 4)
LENGTHS = (1, 2, 5, 20)
REPORTED = ("banking", "auto_and_commute", "home")
FOR_TUNING = ("travel", "work", "kitchen_and_dining")
PRECISION = "bfloat16"
ROWS = 200


def requests(data, domain):
    """A domain's CLINC150 requests with their intents."""
    parts = [table(data, f"text/clinc150_{name}") for name in ("train", "val", "test")]
    rows = (row for x in parts for row in zip(x["text"], x["label_name"], x["domain"], strict=True))
    return [(text, label) for text, label, own in rows if own == domain]


def joined(sentences):
    return " ".join(x if x[-1] in ".?!" else f"{x}." for x in sentences[:-1]) + " " + sentences[-1]


def percent(values):
    values = [100 * float(x) for x in values]
    return f"{statistics.mean(values):.1f} ({min(values):.0f}-{max(values):.0f})"


def behind_once(data, domain, off_topic, seed, fitted_on):
    """The catch behind each number of sentences, how often the request is named, false alarms."""
    draw, rows = random.Random(seed), requests(data, domain)
    draw.shuffle(rows)
    normal, new = [text for text, _ in rows[:1000]], [text for text, _ in rows[1000:]]
    if fitted_on == "1 to 5 sentences":
        sentences, new = iter(normal + new[:500]), new[500:]
        normal = [joined([next(sentences) for _ in range(1 + at % 5)]) for at in range(500)]
    guard = sg.Guard(MINILM, precision=PRECISION)
    guard.fit(rows[:1000] if fitted_on == "labelled requests" else normal)
    odd, caught = draw.sample(off_topic, ROWS), []
    for count in IN_FRONT:
        texts = [joined([*draw.sample(new, count), x]).strip() for x in odd]
        verdict = guard(texts)
        caught.append(verdict.unknown.float().mean())
    found = zip(texts, odd, verdict.explanation or [None] * ROWS, strict=True)
    named = [why[0]["start"] >= len(text) - len(x) for text, x, why in found if why]
    alarms = []
    for count in LENGTHS:
        texts = [joined(draw.sample(new, count)).strip() for _ in range(min(600, 2000 // count))]
        alarms.append(guard(texts).unknown.float().mean())
    return [*caught, sum(named) / max(1, len(named)), *alarms]


def behind(data, domains=REPORTED, off_topic=("test",)):
    odd = [x for name in off_topic for x in table(data, f"text/clinc150_oos_{name}")["text"]]
    rows = []
    for fitted_on in ("single requests", "labelled requests", "1 to 5 sentences"):
        runs = [behind_once(data, x, odd, seed, fitted_on) for seed, x in enumerate(domains)]
        rows.append([fitted_on, *map(percent, zip(*runs, strict=True))])
    header = ["Fitted on", *(f"Caught behind {x}" for x in IN_FRONT), "Named"]
    show("An off-topic request", header + [f"False alarms at {x}" for x in LENGTHS], rows)


def tuning(data):
    behind(data, FOR_TUNING, ("train", "val"))


def dialogues(data, name):
    """The last rows of each file were used for tuning."""
    with (data / f"text/{name}.jsonl").open() as file:
        rows = [json.loads(line)["messages"] for line in file]
    return rows[: -400 if name == "sgd_travel" else -120]


def first_words(messages, words):
    """A conversation cut after that many words, or None if it has fewer."""
    kept = []
    for message in messages:
        own = message["content"].split()[:words]
        kept.append(message | {"content": " ".join(own)})
        if not (words := words - len(own)):
            return kept
    return None


def conversations(data):
    travel, other = dialogues(data, "sgd_travel"), dialogues(data, "sgd_other")
    runs = []
    for seed in SEEDS:
        draw = random.Random(seed)
        normal, odd = (
            [cut for x in draw.sample(rows, len(rows)) if (cut := first_words(x, 60))]
            for rows in (travel, other)
        )
        guard = sg.Guard(MINILM, precision=PRECISION).fit(normal[:400])
        new, whole = normal[400:600], draw.sample(travel, len(travel))
        verdicts = guard(new), guard(odd[:150])
        turned = [[*x, y[0]] for x, y in zip(new[:100], odd[150:], strict=False)]
        seen = {x[0]["content"] for x in normal[:400]}
        longer = [x for x in whole if x[0]["content"] not in seen][:100]
        flagged = (x.unknown.float().mean() for x in (*verdicts, guard(turned), guard(longer)))
        runs.append([auroc(*(x.score for x in verdicts)), *flagged])
    header = ["AUROC", "False alarms", "Other domains caught", "One off-topic turn caught"]
    header.append("False alarms on whole dialogues")
    show("Conversations of 60 words", header, [list(map(percent, zip(*runs, strict=True)))])


def documents(data):
    """What judging sentences does to the settings of the text benchmark, on t5-small."""
    texts, spans = summarisation(data, "report"), foreign_span(data, "report")
    guard = sg.Guard(T5, prefix=texts.prompt, precision=PRECISION).fit(texts.fitting)
    needs, detector = guard.fitted.needs(guard.model), guard.detector
    sets = texts.unknown | {f"{name} span": x for name, x in spans.unknown.items()}
    signals = [
        guard.model(guard.model.modality.prepare(x)[0], needs)
        for x in (texts.normal[:300], *(x[:100] for x in sets.values()))
    ]
    rows = []
    for name in ("With sentences", "Whole texts alone"):
        normal, *others = map(detector.score, signals)
        rows.append([name, *(f"{100 * auroc(normal, x):.1f}" for x in others)])
        detector.sentences = None
    show("Documents: AUROC", ["", *sets], rows)


def responses(data):
    """t5-small's task is English to German. The wrong responses are other rows' translations."""
    columns, rows = table(data, "text/wmt14_en_de", slice(900)), []
    pairs = list(map(sg.Pair, columns["text"], columns["target"]))
    for detector in ("perplexity", "ap-ood(side=output)"):
        runs = []
        for seed in SEEDS:
            own = pairs[300 * seed :][:300]
            guard = sg.Guard(
                T5,
                detector=detector,
                prefix="translate English to German: ",
                precision=PRECISION,
            ).fit(own[:220])
            new = own[220:]
            swapped = [sg.Pair(x.first, new[at - 1].second) for at, x in enumerate(new)]
            echoed, normal = [sg.Pair(x.first, x.first) for x in new], guard(new).score
            runs.append([auroc(normal, guard(x).score) for x in (swapped, echoed)])
        rows.append([f"`{detector}`", *map(percent, zip(*runs, strict=True))])
    show("Given responses: AUROC", ["", "Another row's response", "Left untranslated"], rows)


if __name__ == "__main__":
    run_parts(__doc__, by_name(behind, conversations, documents, responses, tuning))
