"""The adapter `auto` on streams that help adapters, and on those that wreck them."""

from statistics import fmean

from adaptation import HEAD_ONLY, named

import shiftguard as sg
from shiftguard.adapters import AutoAdapter
from shiftguard.modalities.corruptions import CORRUPTIONS, TUNING_CORRUPTIONS

from common import (
    CIFAR_TRANSFORM,
    DISTILBERT,
    FOUR,
    RESNET_18,
    VIT_TINY,
    by_name,
    cached,
    cifar_resnet,
    run_parts,
    show,
    table,
)

FORWARD_ONLY = {"auto": "auto", "neo": HEAD_ONLY["neo"]}
LEARNING = {"auto, escalating": AutoAdapter(escalate=True), "nctta": "nctta"}
SKEWED = ["class-sorted", "one-class"]


def stress(name, **setting):
    """Cached, as the outcomes by adapter."""
    result = cached(f"safe-{name}", lambda: sg.stress(**setting).outcomes)
    return {x.adapter: [y for y in result if y.adapter == x.adapter] for x in result}


def from_the_alarm(run):
    """The accuracies from the first row on that `auto` answers otherwise than the model."""
    starts = []
    for plain, auto in zip(run["none"], run["auto"], strict=True):
        changed = ((plain.confidence - auto.confidence).abs() > 1e-4).nonzero()
        starts.append(int(changed[0]) if len(changed) else None)
    rows = sum(
        len(x.label) - at for x, at in zip(run["none"], starts, strict=True) if at is not None
    )
    accuracies = {
        adapter: fmean(
            float(x.correct[at:].float().mean())
            for x, at in zip(outcomes, starts, strict=True)
            if at is not None
        )
        for adapter, outcomes in run.items()
    }
    return rows, accuracies


def whole(run, stream, clean):
    def chosen(outcomes):
        return [x for x in outcomes if x.stream == stream and (x.shift == "clean") == clean]

    rows = sum(len(x.correct) for x in chosen(run["none"]))
    return rows, {k: fmean(x.accuracy for x in chosen(v)) for k, v in run.items() if chosen(v)}


def joined(*runs):
    return {adapter: [x for run in runs for x in run[adapter]] for adapter in runs[0]}


def report(title, shuffled, clean, skewed, opened, lone):
    lines = {
        "Clean, shuffled": whole(clean, "single", True),
        "Clean, sorted by class": whole(clean, "class-sorted", True),
        "Clean, one class": whole(clean, "one-class", True),
        "Clean, one at a time": whole(clean, "batch-of-one", True),
        "Shifted, sorted by class": whole(skewed, "class-sorted", False),
        "Shifted, one class": whole(skewed, "one-class", False),
        "Shifted, half OOD": whole(opened, "open-set", False),
        "Shifted, one at a time": whole(lone, "batch-of-one", False),
        "Shifted, shuffled": whole(shuffled, "single", False),
        "The same, from the alarm on": from_the_alarm(shuffled),
    }
    others = list(shuffled)[1:]
    rows = [
        [
            name,
            f"{count:,}",
            f"{100 * x['none']:.1f}",
            *(f"{100 * (x[k] - x['none']):+.1f}" if k in x else "" for k in others),
        ]
        for name, (count, x) in lines.items()
    ]
    show(title, ["Stream", "Rows", "Unadapted", *others], rows)


def cifar(data, name="cifar", depth=20, shifts=CORRUPTIONS, few=FOUR):
    forward_only = FORWARD_ONLY | named("norm-stats")

    def run(part, adapters=forward_only, **options):
        setting = {"model": cifar_resnet(data, depth), "preprocess": CIFAR_TRANSFORM}
        setting |= {"data": table(data, "cifar/cifar10_test", slice(3000)), "clean": False}
        setting |= {"held_out": table(data, "cifar/cifar10_test", slice(3000, None))}
        return stress(f"{name}-{part}", **setting | options, adapters=adapters)

    unknown, every = table(data, "cifar/cifar100_test"), ["single", *SKEWED, "batch-of-one"]
    report(
        f"CIFAR-10 ResNet-{depth}",
        run("shuffled", forward_only | LEARNING, shifts=shifts, rows=768),
        run("clean", shifts=[], clean=True, streams=every, rows=3000),
        run("skewed", shifts=few, streams=SKEWED, rows=2000, seed=1),
        run("open", shifts=few, streams="open-set", unknown=unknown, rows=512, seed=2),
        run("lone", shifts=few, streams="batch-of-one", rows=512, seed=3),
    )


def tuning(data):
    """The only corruptions that `auto` was designed on."""
    cifar(data, "tuning", shifts=TUNING_CORRUPTIONS, few=TUNING_CORRUPTIONS)


def imagenet(data, model, title, adapters):
    def run(part, adapters=adapters, **options):
        setting = {"model": model, "data": data / "imagenet/val1k.parquet", "clean": False}
        setting |= {"held_out": table(data, "imagenet/train1k", slice(600)), "shifts": FOUR}
        return stress(f"{title}-{part}", **setting | options, adapters=adapters)

    # Only this file has many rows of a class.
    ten_classes = {"data": data / "imagenet/subset_train.parquet", "rows": 1000}
    unknown = sg.Data(data / "ood224/dtd.parquet", labels=False)
    kinds = ["single", *SKEWED, "batch-of-one"]
    report(
        title,
        run("shuffled", adapters | LEARNING, rows=512, severity=4),
        joined(
            run("clean", shifts=[], clean=True, streams=kinds[::3], rows=1000),
            run("clean-ten", shifts=[], clean=True, streams=kinds, **ten_classes),
            run("clean-again", shifts=[], clean=True, streams=SKEWED, seed=1, **ten_classes),
        ),
        run("skewed", shifts=FOUR[::2], streams=SKEWED, **ten_classes),
        run("open", streams="open-set", unknown=unknown, rows=256, seed=2, severity=4),
        run("lone", shifts=FOUR[1::2], streams="batch-of-one", rows=384, seed=3, severity=4),
    )


def vit(data):
    imagenet(data, VIT_TINY, "ViT-Tiny", FORWARD_ONLY)


def resnet(data):
    imagenet(data, RESNET_18, "ResNet-18", FORWARD_ONLY)


def text(data):
    def run(part, adapters=FORWARD_ONLY, **options):
        setting = {"model": DISTILBERT, "data": data / "text/sst2_dev.parquet", "rows": 872}
        setting |= {"held_out": table(data, "text/sst2_train", slice(600)), "clean": False}
        setting |= {"shifts": ["typos", "dropped_words"], "severity": 5}
        return stress(f"sst-2-{part}", **setting | options, adapters=adapters)

    unknown = table(data, "text/wmt14_en_de")
    report(
        "DistilBERT on SST-2",
        run("shuffled"),
        run("clean", shifts=[], clean=True, streams=["single", *SKEWED, "batch-of-one"]),
        run("skewed", streams=SKEWED, seed=1),
        run("open", streams="open-set", unknown=unknown, rows=436, seed=2),
        run("lone", streams="batch-of-one", rows=256, seed=3),
    )


if __name__ == "__main__":
    run_parts(__doc__, by_name(cifar, vit, resnet, text, tuning))
