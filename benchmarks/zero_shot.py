"""Detection with a zero-shot classifier: `auto` against MCM, with and without negative names."""

import re
from collections import defaultdict
from dataclasses import replace
from functools import cache

import torch
from detection import interval, value

import shiftguard as sg
from shiftguard.core import Reference, Signals
from shiftguard.core.concepts import ConceptHead
from shiftguard.core.digests import digest
from shiftguard.data import open_data
from shiftguard.detectors.auto.columns import inner_columns
from shiftguard.guard.extraction import extracted_batches
from shiftguard.models import load_model
from shiftguard.models.inner import inner_layers

from common import by_name, cached, run_parts, show, shuffled, table

SIGLIP = "google/siglip-base-patch16-224"
SPLITS = range(5)
DETECTORS = ("mcm", "max-logit", "mahalanobis++", "auto")


@cache
def tower():
    return load_model(SIGLIP, precision="bfloat16")


def read(data, dataset, rows):
    """The signals of a data set's first rows, and each row's class name."""
    columns = table(data, dataset, slice(rows))

    def compute():
        source = open_data(columns, tower().modality)
        batches = extracted_batches(tower(), source, inner_layers(tower()), 16)
        signals = Signals.concatenate([batch.signals.to("cpu") for batch in batches])
        return signals.features, {name: signals.extras[name] for name in inner_columns(signals)}

    features, inner = cached(f"siglip-{dataset}-{rows}".replace("/", "_"), compute)
    return Signals(features, None, inner), columns["label_name"]


def words(label):
    return re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", label).lower()


def heads(names):
    """A function from classes and negatives, all among `names`, to their head."""
    texts = sorted(set(map(words, names)))
    whole = cached(
        f"siglip-names-{digest(texts)}",
        lambda: load_model(SIGLIP, classes=texts).module.head.concepts().to("cpu"),
    )

    def rows(some):
        return whole.weight[[texts.index(words(name)) for name in some]]

    return lambda classes, negatives=(): ConceptHead(
        rows(classes), whole.bias[: len(classes)], negatives=rows(negatives) if negatives else None
    )


def among(names, wanted):
    return torch.tensor([name in wanted for name in names])


def gap(first, second):
    return value([first]) - value([second])


class Results:
    """By setting and detector, the scores of the known and the unknown rows of each split."""

    def __init__(self):
        self.pairs = defaultdict(lambda: defaultdict(list))

    def add(self, title, head, fitting, labels, known, unknown):
        def scored(detector, signals):
            return detector.score(replace(signals, logits=head(signals.features)))

        data = Reference.of(replace(fitting, logits=head(fitting.features)), labels, head)
        for name in DETECTORS:
            detector = sg.detectors.registry.create(name).fit(data)
            for kind, rows in unknown.items():
                pair = scored(detector, known), scored(detector, rows)
                self.pairs[title.format(kind)][name].append(pair)

    def show(self, title):
        rows = [
            [
                setting,
                *(f"{value(found[name]):.2f}" for name in DETECTORS),
                interval(found["auto"], found["mcm"]),
                f"{min(map(gap, found['auto'], found['mcm'])):+.2f}",
            ]
            for setting, found in self.pairs.items()
        ]
        names = [f"`{name}`" for name in DETECTORS]
        show(title, ["AUROC", *names, "`auto` less `mcm`", "Worst split"], rows)


def imagenette(data):
    train, names = read(data, "imagenet/subset_train", 400)
    known, truth = read(data, "imagenet/subset_val", 300)
    others, other_names = read(data, "imagenet/val1k", 400)
    classes = sorted(set(names))
    unknown = {
        "other classes": others[~among(other_names, classes)],
        "textures": read(data, "ood224/dtd", 200)[0],
        "flowers": read(data, "ood224/flowers", 200)[0],
    }
    # These name no class of an unknown row.
    unseen = table(data, "imagenet/val1k")["label_name"][400:]
    negatives = [name for name in dict.fromkeys(unseen) if name not in classes + other_names][:100]
    head_of, results = heads(classes + negatives), Results()
    labels = torch.tensor([classes.index(name) for name in names])
    for title, rows, labelled, head in (
        ("200 labelled rows", 200, True, head_of(classes)),
        ("45 unlabelled rows", 45, False, head_of(classes)),
        ("200 labelled rows, 100 negatives", 200, True, head_of(classes, negatives)),
    ):
        for seed in SPLITS:
            drawn = shuffled(torch.arange(len(train)), seed)[:rows]
            given = labels[drawn] if labelled else None
            results.add(title + ": {}", head, train[drawn], given, known, unknown)
    results.show("Imagenette")
    answers = head_of(classes)(known.features).argmax(1).tolist()
    right = sum(classes[at] == name for at, name in zip(answers, truth, strict=True))
    print(f"\nAccuracy: {right / len(truth):.1%}")


def left_out_classes(data):
    """A third of the classes are unknown, and half of the other rows are fitted on."""
    results = Results()
    for title, dataset, count in (
        ("PACS photos", "shift/pacs_photo", 420),
        ("CIFAR-10", "cifar/cifar10_test", 400),
        ("Fashion-MNIST", "images/fashion_mnist_test", 300),
        ("EuroSAT", "images/eurosat", 400),
    ):
        signals, names = read(data, dataset, count)
        every, head_of = sorted(set(names)), heads(names)
        for seed in SPLITS:
            order = [every[at] for at in shuffled(torch.arange(len(every)), seed)]
            strange, classes = order[: len(every) // 3], order[len(every) // 3 :]
            fitting, known = shuffled(among(names, classes).nonzero()[:, 0], seed).chunk(2)
            labels = torch.tensor([classes.index(names[at]) for at in fitting])
            parts = signals[fitting], labels, signals[known], {"": signals[among(names, strange)]}
            results.add(title, head_of(classes), *parts)
            results.add(
                f"{title}, with their names as negatives", head_of(classes, strange), *parts
            )
    results.show("Left-out classes")


if __name__ == "__main__":
    run_parts(__doc__, by_name(imagenette, left_out_classes))
