"""Visual inspection: defects, long parts, whole-image unknowns and speed.

ANOMALIB_PYTHON names the interpreter of an environment that has anomalib. Without it, its rows are
left out.
"""

import io
import os
import re
import subprocess
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import timm
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score
from torch.nn import functional as F

import shiftguard as sg
from shiftguard.core import Signals
from shiftguard.data import open_data
from shiftguard.detectors import APOOD, AutoDetector, PatchCore
from shiftguard.guard.extraction import extracted_batches
from shiftguard.guard.fitting import Job, read_rows
from shiftguard.models import load_model

from common import RESNET_18, by_name, cached, race, run_parts, seconds, show, shuffled

DINO = "facebook/dinov2-small"
NAMES = {DINO: "DINOv2-small", RESNET_18: "ResNet-18"}
SETS = ("magnetic_tile", "mvtec_bottle")
SEEDS = 3
WHOLE = "`auto` without patches"
ANOMALIB = os.environ.get("ANOMALIB_PYTHON")


def encoder(name):
    if name == DINO:
        return name
    return timm.create_model(f"hf-hub:{name}", pretrained=True, num_classes=0).eval()


@cache
def parts(data, name):
    rows = pq.read_table(data / f"defects/{name}.parquet").to_pylist()
    return [[row for row in rows if row["split"] == split] for split in ("train", "test")]


def images(rows):
    return [row["image"]["bytes"] for row in rows]


def untouched(rows):
    """The tiles that no setting was chosen on. Exposures of one tile have close file numbers."""
    numbers = np.array([int(re.search(r"num_(\d+)", x["image"]["path"])[1]) for x in rows])
    ordered = np.sort(numbers)
    group = np.cumsum(np.diff(ordered, prepend=ordered[0]) > 500)
    return group[np.searchsorted(ordered, numbers)] % 3 == 2


def halves(rows):
    """A guard fits on half of its rows, and sets the threshold on the others."""
    return [shuffled(torch.arange(rows), seed)[: rows // 2].sort().values for seed in range(SEEDS)]


def signals_of(rows, files):
    batches = extracted_batches(rows.model, open_data(files, rows.model.modality), rows.needs, 16)
    return Signals.concatenate([x.signals for x in batches])


def judged(name, normal, test, more=()):
    """For each detector and seed, the scores and the heatmaps. The model sees each image once."""
    model = load_model(encoder(name))
    needs = [need for detector in more for need in detector.needs(model)]
    job = Job(open_data(normal, model.modality), needs=needs, wishes=AutoDetector().wishes(model))
    rows = read_rows(model, job)
    signals, found = signals_of(rows, test), {}
    for half in halves(len(rows.fitting)):
        data = rows.fitting[half]
        fitted = {WHOLE: AutoDetector().fit(replace(data, classless=None))}
        fitted |= {f"`{x}`": x.fresh().fit(data) for x in (AutoDetector(), *more)}
        for title, x in fitted.items():
            heatmaps = x.heatmap(signals) if x.has_heatmap else None
            found.setdefault(title, []).append((x.score(signals), heatmaps))
    return found


def anomalib(normal, test):
    with tempfile.TemporaryDirectory() as folder:
        path, script = Path(folder) / "job.pt", Path(__file__).with_name("anomalib_patchcore.py")
        torch.save(
            {"backbone": RESNET_18.removeprefix("timm/"), "normal": normal, "test": test}, path
        )
        subprocess.run([ANOMALIB, script, path], check=True, capture_output=True)
        return torch.load(path)


def pixel_auroc(rows, heatmaps):
    """Each heatmap is stretched to its image. Every other pixel in each direction counts."""
    truth, heat = [], []
    for row, heatmap in zip(rows, heatmaps, strict=True):
        size = Image.open(io.BytesIO(row["image"]["bytes"])).size[::-1]
        mask = row["mask"] and np.array(Image.open(io.BytesIO(row["mask"])).convert("L"))
        truth.append((np.zeros(size) if mask is None else mask)[::2, ::2].ravel() > 127)
        stretched = F.interpolate(heatmap[None, None], size, mode="bilinear")
        heat.append(stretched[0, 0, ::2, ::2].flatten())
    return roc_auc_score(np.concatenate(truth), torch.cat(heat))


def cell(values):
    values = 100 * np.array(values)
    spread = f" ({values.min():.1f}–{values.max():.1f})" if np.ptp(values) >= 0.05 else ""
    return f"{values.mean():.1f}{spread}"


HEADER = ["Tiles, untouched", "Tiles, all", "Bottles", "Bottles' pixels"]


def accuracy(data, tiles, bottles):
    """From each set's runs, as scores and heatmaps."""
    tile_rows, bottle_rows = (parts(data, name)[1] for name in SETS)
    labels, kept = np.array([x["label"] for x in tile_rows]), untouched(tile_rows)
    return [
        cell([roc_auc_score(labels[kept], x[kept]) for x, _ in tiles]),
        cell([roc_auc_score(labels, x) for x, _ in tiles]),
        cell([roc_auc_score([row["label"] for row in bottle_rows], x) for x, _ in bottles]),
        "" if bottles[0][1] is None else cell([pixel_auroc(bottle_rows, x) for _, x in bottles]),
    ]


def defects(data):
    def runs(model, name):
        more = [PatchCore(), *[APOOD()] * (model == DINO)]
        key = f"inspection-{NAMES[model]}-{name}"
        return cached(key, lambda: judged(model, *map(images, parts(data, name)), more))

    rows = []
    for model, title in NAMES.items():
        tiles, bottles = (runs(model, name) for name in SETS)
        rows += [[title, x, *accuracy(data, tiles[x], bottles[x])] for x in tiles]
    show("Defects, AUROC", ["Model", "Detector", *HEADER], rows)


def beside_anomalib(data):
    """Both banks come from the same 48 images: anomalib's time grows with their square."""

    def runs(name):
        normal, test = map(images, parts(data, name))
        model = load_model(encoder(RESNET_18))
        job = Job(open_data(normal[:48], model.modality), needs=PatchCore().needs(model))
        rows = read_rows(model, job)
        ours, signals = PatchCore().fit(rows.fitting), signals_of(rows, test)
        theirs = cached(f"inspection-anomalib-{name}", lambda: anomalib(normal[:48], test))
        return [(ours(signals), ours.heatmap(signals))], [(theirs["scores"], theirs["heatmaps"])]

    if ANOMALIB:
        found = zip(("`patchcore`", "anomalib"), *map(runs, SETS), strict=True)
        rows = [[title, *accuracy(data, *sets)] for title, *sets in found]
        show("ResNet-18 and 48 good parts, AUROC", ["Detector", *HEADER], rows)


def long_parts(data):
    """Eight bottles in a row, of which the first or the last may have a small break."""
    train, test = parts(data, "mvtec_bottle")
    random = np.random.default_rng(0)

    def strip(pool, end=None, at=0):
        rows = [pool[x] for x in random.integers(len(pool), size=8)]
        rows[at] = end or rows[at]
        return np.hstack([np.array(Image.open(io.BytesIO(x))) for x in images(rows)])

    good, broken = ([x for x in test if x["label_name"] == y] for y in ("good", "broken_small"))
    new = [strip(good) for _ in good] + [strip(good, x, -(n % 2)) for n, x in enumerate(broken)]
    labels, normal = [0] * len(good) + [1] * len(broken), [strip(train) for _ in range(60)]
    rows = []
    for detector in "knn", "auto":
        guard = sg.Guard(encoder(RESNET_18), detector=detector, false_alarms=0.1)
        scores = guard.fit(sg.Data(normal, groups=list(range(60))))(new).score
        rows.append([f"`{detector}`", cell([roc_auc_score(labels, scores)])])
    show("Parts of 8:1, ResNet-18", ["Detector", "AUROC"], rows)


def unknowns(data):
    """No labels are given. The even classes are normal, and the odd ones unknown."""
    rows = []
    for name in "images/eurosat", "shift/pacs_cartoon", "shift/pacs_sketch":
        table = pq.read_table(data / f"{name}.parquet").to_pylist()
        known, unknown = (images([x for x in table if x["label"] % 2 == y]) for y in (0, 1))
        normal, test, labels = known[:120], known[120:170] + unknown[:50], [0] * 50 + [1] * 50
        for model, title in NAMES.items():
            found = cached(
                f"inspection-{title}-{Path(name).name}",
                lambda: judged(model, normal, test),  # noqa: B023
            )
            cells = (cell([roc_auc_score(labels, x) for x, _ in runs]) for runs in found.values())
            rows.append([Path(name).name, title, *cells])
    show("Whole-image unknowns, AUROC", ["Data", "Model", WHOLE, "`auto`"], rows)


def speed(data):
    normal, test = map(images, parts(data, "magnetic_tile"))
    normal, test, rows = normal[:96], test[:48], []
    for model, title in NAMES.items():
        guard = sg.Guard(encoder(model))
        fit = seconds(lambda: guard.fit(normal))  # noqa: B023
        inputs = guard.warm_up(test[:8]).model.modality.prepare(test)[0]
        pixels = dict(inputs.kwargs) or inputs.main
        runs = {
            "encoder": lambda: guard.model(inputs),  # noqa: B023
            "guard": lambda: guard(pixels),  # noqa: B023
            "files": lambda: guard(test),  # noqa: B023
        }
        taken = {name: 1000 * x / len(test) for name, x in race(runs, 3).items()}
        added = f"{taken['guard'] / taken['encoder'] - 1:.0%}"
        rows.append([title, "`auto`", f"{fit:.1f}", f"{taken['files']:.1f}", added])
    if ANOMALIB:  # it sets no threshold, so it gets only as many images as our bank does
        found = anomalib(normal[:48], test)
        each = f"{1000 * found['score'] / len(test):.1f}"
        rows.append(["ResNet-18", "anomalib", f"{found['fit']:.1f}", each, ""])
    show("Speed", ["Model", "Detector", "Fit, s", "ms a file", "Added to the encoder"], rows)


if __name__ == "__main__":
    run_parts(__doc__, by_name(defects, beside_anomalib, long_parts, unknowns, speed))
