"""The adapter `auto` on streams that help adapters, and on those that wreck them."""

from itertools import chain

import numpy as np
from streams import (
    CIFAR,
    CIFAR_TEST,
    FEWER_PHOTOS,
    IMAGENET,
    PACS,
    PHOTOS,
    TEN_CLASSES,
    Images,
    Run,
    Stream,
    results,
)

import shiftguard as sg
from shiftguard.modalities.corruptions import CORRUPTIONS, TUNING_CORRUPTIONS

from common import DISTILBERT, FOUR, by_name, run_parts, show, table

SEEDS, WARM_UP = (0, 1, 2), 256
FIVE = (*FOUR, "jpeg_compression")
SMALL = ("ViT-Tiny", "ResNet-18")


class Measured:
    """Each model's streams, through the unadapted model and some adapters."""

    def __init__(self, data, streams, adapters, seeds=SEEDS):
        self.seeds = seeds
        runs = [
            Run(model, stream, adapter, seed)
            for model, own in streams.items()
            for stream in own
            for adapter in (None, *adapters)
            for seed in seeds
        ]
        self.results = results(data, runs)

    def accuracy(self, model, streams, adapter, start=0, others=False):
        """[seeds], in percent: the mean over the streams."""

        def of(run):
            right, is_other, _ = self.results[run]
            return 100 * right[start:][is_other[start:] == others].mean()

        return np.mean(
            [[of(Run(model, x, adapter, seed)) for seed in self.seeds] for x in streams], 0
        )

    def gain(self, model, streams, adapter, **rows):
        plain, adapted = (self.accuracy(model, streams, x, **rows) for x in (None, adapter))
        return adapted - plain


def spread(gains):
    return f"{gains.mean():+.1f}" + f" ± {gains.std(ddof=len(gains) > 1):.1f}" * (len(gains) > 1)


def shuffled(dataset, shifts, severity):
    return [Stream(Images(dataset, shift, severity)) for shift in shifts]


GAINS_HEADER = ["", "Unadapted", "neo", "auto", "Ratio", "neo, all rows", "auto, all rows"]


def gains_line(title, measured, model, streams):
    late = {x: measured.gain(model, streams, x, start=WARM_UP) for x in ("neo", "auto")}
    plain = measured.accuracy(model, streams, None, WARM_UP).mean()
    ratio = f"{late['auto'].mean() / late['neo'].mean():.1f}"
    whole = [spread(measured.gain(model, streams, x)) for x in late]
    return [title, f"{plain:.1f}", *map(spread, late.values()), ratio, *whole]


def gains(data, shifts=FIVE):
    streams, lines, rows = shuffled(PHOTOS, shifts, 5), [], []
    for model in IMAGENET:
        measured = Measured(data, {model: streams}, ["neo", "auto"])
        lines.append(gains_line(model, measured, model, streams))
        both = (
            [measured.accuracy(model, [x], y, WARM_UP).mean() for y in (None, "neo", "auto")]
            for x in streams
        )
        rows.append([model, *("{:.0f}, {:.0f}, {:.0f}".format(*x) for x in both)])
    show("Severity 5", GAINS_HEADER, lines)
    show("Accuracy unadapted, with neo and with auto", ["", *shifts], rows)


def all_corruptions(data):
    """ViT-B in one order, with fewer photos under the other ten."""
    others = [x for x in CORRUPTIONS if x not in FIVE]
    five, ten = shuffled(PHOTOS, FIVE, 5), shuffled(FEWER_PHOTOS, others, 5)
    measured = Measured(data, {"ViT-B": five + ten}, ["neo", "auto"], seeds=[0])
    named = {"The other ten": ten, "All fifteen": five + ten}
    show("ViT-B", GAINS_HEADER, [gains_line(k, measured, "ViT-B", x) for k, x in named.items()])


def tuning(data):
    """The only corruptions that `auto` was designed on."""
    gains(data, TUNING_CORRUPTIONS)


def published(data):
    streams, adapters = shuffled(PHOTOS, FIVE, 5), ["auto", "roid", "neo"]
    measured = Measured(data, dict.fromkeys(IMAGENET, streams), adapters, seeds=[0])
    rows = [
        [model, *(spread(measured.gain(model, streams, x, start=WARM_UP)) for x in adapters)]
        for model in IMAGENET
    ]
    show("Beside ROID", ["", *adapters], rows)


def pacs(data):
    streams = {x: Stream(Images(f"shift/pacs_{x}")) for x in ("cartoon", "sketch")}
    measured = Measured(data, {PACS: streams.values()}, ["neo", "auto"])
    lines = [gains_line(f"PACS, {name}", measured, PACS, [x]) for name, x in streams.items()]
    show("A probe on photos", GAINS_HEADER, lines)


def cifar(data):
    streams = shuffled(CIFAR_TEST, FIVE, 3)
    measured = Measured(data, {CIFAR: streams}, ["neo", "auto"])
    show("Severity 3", GAINS_HEADER, [gains_line(CIFAR, measured, CIFAR, streams)])


def hard_streams(model):
    """By name. Only `TEN_CLASSES` has many photos of a class."""
    small = model == CIFAR
    varied, few = (CIFAR_TEST, CIFAR_TEST) if small else (PHOTOS, TEN_CLASSES)
    unknown, severity = ("cifar/cifar100_test", 3) if small else ("ood224/dtd", 5)
    two = FOUR[::2]

    def skewed(order):
        return [Stream(Images(few, x, 3), order) for x in two]

    return {
        "Clean": [Stream(Images(varied))],
        "Clean, sorted by class": [Stream(Images(few), "sorted")],
        "Clean, half unknown": [Stream(Images(varied), others=Images(unknown))],
        "Mild: severity 1": shuffled(varied, ("fog", "jpeg_compression", "brightness"), 1),
        "Sorted by class": skewed("sorted"),
        "One class": skewed("one-class"),
        "Half unknown": [
            Stream(Images(varied, x, severity), others=Images(unknown, x, severity)) for x in two
        ],
        "Single rows": [Stream(Images(varied, FOUR[0], severity), "single-rows")],
        "Mixed: shifted rows": [
            Stream(Images(varied, x, severity), others=Images(varied)) for x in two
        ],
    }


def harm(data, models=SMALL, seeds=SEEDS):
    named = {model: hard_streams(model) for model in models}
    streams = {model: [*chain(*x.values())] for model, x in named.items()}
    measured = Measured(data, streams, ["auto"], seeds)

    def line(title, name, **rows):
        return [title, *(spread(measured.gain(x, named[x][name], "auto", **rows)) for x in models)]

    rows = [line(name, name) for name in named[models[0]]]
    rows.append(line("Mixed: clean rows", "Mixed: shifted rows", others=True))
    pure = {x: [y._replace(others=None) for y in named[x]["Mixed: shifted rows"]] for x in models}
    unmixed = Measured(data, pure, ["auto"], seeds)
    rows.append(
        ["The same shifts, unmixed", *(spread(unmixed.gain(x, pure[x], "auto")) for x in models)]
    )
    show("Points gained on all rows", ["Stream", *models], rows)


def cifar_harm(data):
    harm(data, (CIFAR,))


def large_harm(data):
    harm(data, ("ResNet-50",), seeds=[0])


def text(data):
    adapters = ["auto", "neo", "burst"]
    result = sg.stress(
        DISTILBERT,
        data / "text/sst2_dev.parquet",
        held_out=table(data, "text/sst2_train", slice(300)),
        shifts=["typos:5"],
        adapters=adapters,
        rows=640,
    )
    rows = [[x, *(result.gain(y, shift=x) for y in adapters)] for x in result.shifts]
    show("DistilBERT on SST-2: points gained", ["", *adapters], rows)


if __name__ == "__main__":
    helped = gains, all_corruptions, published, pacs, cifar, text
    run_parts(__doc__, by_name(*helped, harm, cifar_harm, large_harm, tuning))
