"""The adapter `auto` inside a guard: a very long stream, and detection under shift."""

import torch

import shiftguard as sg
from shiftguard.core.stats.ranks import auroc
from shiftguard.modalities.corruptions import CORRUPTIONS, TUNING_CORRUPTIONS

from common import (
    CIFAR_TRANSFORM,
    FOUR,
    VIT_TINY,
    by_name,
    cifar_pixels,
    cifar_resnet,
    corrupted,
    run_parts,
    show,
    shuffled,
    table,
)


def cifar_guard(data, adapter):
    guard = sg.Guard(cifar_resnet(data), preprocess=CIFAR_TRANSFORM, adapter=adapter)
    return guard.fit(table(data, "cifar/cifar10_test", slice(2000, None)))


def long_stream(data):
    """2,000 images, clean, then three times through the 15 corruptions, then clean again."""
    labels = torch.tensor(table(data, "cifar/cifar10_test", slice(2000))["label"])
    rounds = [["clean"], *3 * [CORRUPTIONS], 4 * ["clean"]]
    guards = {
        name: cifar_guard(data, None if name == "none" else name) for name in ("none", "auto")
    }
    pixels = {
        name: cifar_pixels(data, "cifar/cifar10_test", name) for name in rounds[0] + [*CORRUPTIONS]
    }
    plain = {name: (guards["none"](x).label == labels).float().mean() for name, x in pixels.items()}
    rows, seen = [], 0
    for names in rounds:
        gains = []
        for name in names:
            order = shuffled(torch.arange(2000), seed=seen)
            hits = guards["auto"](pixels[name][order]).label == labels[order]
            gains.append(100 * float(hits.float().mean() - plain[name]))
            seen += len(order)
        unadapted = 100 * sum(plain[name] for name in names) / len(names)
        title = "Clean" if names[0] == "clean" else "15 corruptions"
        figures = (sum(gains) / len(gains), min(gains), gains[-1])
        rows.append([f"{seen:,}", title, f"{unadapted:.1f}", *(f"{x:+.1f}" for x in figures)])
    header = ["Up to row", "Inputs", "Unadapted", "Mean gain", "Worst 2,000 rows", "Last 2,000"]
    show("A long stream (CIFAR-10 ResNet-20)", header, rows)


def flags(guards, known, unknown):
    """On a stream of both, past its first 128 rows."""
    order = shuffled(torch.arange(len(known) + len(unknown)), seed=0)
    stream, strange = torch.cat([known, unknown])[order], (order >= len(known))[128:]
    figures, caught = [], None
    for guard in guards:
        guard.reset()
        verdict = guard(stream)
        score, flagged = verdict.score[128:], verdict.unknown[128:].float()
        figures += [flagged[~strange].mean(), flagged[strange].mean()]
        figures.append(auroc(score[~strange], score[strange]))
        caught = figures[1] if caught is None else caught
    alike = (score[~strange] >= score[strange].quantile(1 - caught)).float().mean()
    return [100 * float(x) for x in (*figures, alike)]


def show_flags(title, results):
    header = [f"{who}: {x}" for who in ("Unadapted", "auto") for x in ("wrong", "caught", "AUROC")]
    results |= {"Mean": torch.tensor(list(results.values())).mean(0).tolist()}
    rows = [[name, *(f"{x:.1f}" for x in row)] for name, row in results.items()]
    show(title, ["Shift", *header, "auto: wrong, when catching as many"], rows)


def detection_cifar(data, shifts=CORRUPTIONS):
    guards = [cifar_guard(data, adapter) for adapter in (None, "auto")]
    results = {
        name: flags(
            guards,
            cifar_pixels(data, "cifar/cifar10_test", name)[:1000],
            cifar_pixels(data, "ood224/dtd", name, rows=250),
        )
        for name in shifts
    }
    show_flags("Detection under shift (CIFAR-10 ResNet-20, textures)", results)


def detection_vit(data):
    held_out = table(data, "imagenet/val1k", slice(500, None))
    guards = [sg.Guard(VIT_TINY, adapter=adapter).fit(held_out) for adapter in (None, "auto")]
    sets = table(data, "imagenet/val1k", slice(500)), table(data, "ood224/dtd", slice(125))
    results = {
        name: flags(guards, *(corrupted(guards[0].model, x, name, 4) for x in sets))
        for name in FOUR
    }
    show_flags("Detection under shift (ViT-Tiny, textures)", results)


def tuning(data):
    detection_cifar(data, TUNING_CORRUPTIONS)


if __name__ == "__main__":
    run_parts(__doc__, by_name(long_stream, detection_cifar, detection_vit, tuning))
