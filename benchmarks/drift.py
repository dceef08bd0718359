"""The drift monitor: false alarms on long streams, and how soon it finds a drift."""

from statistics import median

import torch
from settings import TUNING
from torch.nn import functional as F

import shiftguard as sg
from shiftguard.core.stats.ranks import auroc
from shiftguard.modalities.corruptions import CORRUPTIONS

from common import (
    CIFAR_TRANSFORM,
    by_name,
    cifar_pixels,
    cifar_resnet,
    run_parts,
    show,
    shuffled,
    table,
)

TRIALS = 20


def fitted(setting, seed):
    """A guard with 2,000 calibration rows, and the normal rows that it has not seen."""
    features, labels = setting.held_out
    order = shuffled(torch.arange(len(labels)), seed)
    guard = sg.Guard(setting.model, batch_size=500)
    guard.fit((features[:45], labels[:45]), train=tuple(x[:3000] for x in setting.train))
    guard.calibrate(features[order[:2000]])
    return guard, features[order[2000:]], labels[order[2000:]]


def delay(guard, before, after):
    """Rows from the change to the alarm, looking every 10 rows, and what the drift is called."""
    guard.reset()
    guard(before)
    for seen, rows in enumerate(after.split(10), 1):
        guard(rows)
        if guard.drift.alarm:
            guard(after[10 * seen :][:100])
            return 10 * seen, guard.drift.kind
    return float("inf"), None


def alarms(guard, rows):
    guard.reset()
    guard(rows)
    return guard.drift.alarm


def long_streams(data):
    """Fresh rows from Gaussians with the CIFAR features' class means and covariances."""
    setting = TUNING["CIFAR, ResNet-20"](data)
    features, labels = setting.held_out
    normals = [
        torch.distributions.MultivariateNormal(x.mean(0), x.T.cov() + 1e-6 * torch.eye(64))
        for x in (features[labels == label] for label in range(10))
    ]
    raised, trials = 0, 2 * TRIALS
    for seed in range(trials):
        torch.manual_seed(seed)
        counts = torch.randint(10, (104_000,)).bincount().tolist()
        rows = shuffled(
            torch.cat([x.sample((n,)) for x, n in zip(normals, counts, strict=True)]), seed
        )
        guard = sg.Guard(setting.model, detector="fdbd", batch_size=4000).fit(rows[:4000])
        raised += alarms(guard, rows[4000:])
    show("Drift-free streams of 100,000 rows", ["Streams", "Alarms"], [(trials, raised)])


def real_streams(data):
    columns = {}
    for name in ("CIFAR, ResNet-20", "CLINC150, MiniLM"):
        setting, results = TUNING[name](data), {}
        unknown = next(iter(setting.unknown.values()))
        guard, normal, labels = fitted(setting, seed=0)
        quality = auroc(guard(normal).score, guard(unknown).score)
        for seed in range(TRIALS):
            features = setting.held_out[0]
            order = shuffled(torch.arange(len(features)), seed)
            guard.calibrate(features[order[:2000]])
            normal, labels = features[order[2000:]], setting.held_out[1][order[2000:]]
            mixed = shuffled(torch.cat([normal[500:1850], shuffled(unknown, seed)[:150]]), seed)
            trial = {
                "Alarms, shuffled": alarms(guard, normal),
                "Alarms, sorted by class": alarms(guard, normal[labels.argsort()]),
                "Alarms, one class": alarms(guard, features[setting.held_out[1] == seed % 10]),
                "delay": delay(guard, normal[:500], mixed),
            }
            for key, value in trial.items():
                results.setdefault(key, []).append(value)
        delays, kinds = zip(*results.pop("delay"), strict=True)
        columns[name] = {key: f"{sum(x)} of {TRIALS}" for key, x in results.items()} | {
            "The detector's AUROC": f"{quality:.3f}",
            "Rows to find 10% unknowns (median)": median(delays),
            "Called unknowns": f"{kinds.count('unknowns')} of {TRIALS}",
        }
    keys = next(iter(columns.values()))
    show("Real streams", ["", *columns], [(k, *(x[k] for x in columns.values())) for k in keys])


def video(data):
    """Each image 25 times, moved by up to two of its 32 pixels, with a little noise."""
    guard = sg.Guard(cifar_resnet(data), preprocess=CIFAR_TRANSFORM)
    guard.fit(table(data, "cifar/cifar10_test", slice(2000, None)))
    images, raised = F.pad(cifar_pixels(data, "cifar/cifar10_test", "clean"), [2] * 4, "reflect"), 0
    for scenes in images[: 40 * TRIALS].split(40):
        moves = zip(scenes.repeat_interleave(25, 0), torch.randint(5, (1000, 2)), strict=True)
        frames = torch.stack([image[:, y : y + 32, x : x + 32] for image, (y, x) in moves])
        raised += alarms(guard, frames + 0.02 * torch.randn_like(frames))
    show("Runs of near-duplicates, 1,000 frames", ["Streams", "Alarms"], [(TRIALS, raised)])


def corruptions(data):
    guard, normal, _ = fitted(TUNING["CIFAR, ResNet-20"](data), seed=0)
    rows, body = [], cifar_resnet(data)
    body.linear = torch.nn.Identity()
    for name in CORRUPTIONS:
        shifted = body(cifar_pixels(data, "cifar/cifar10_test", name)[:400])
        delays, kinds = zip(
            *(
                delay(guard, shuffled(normal, seed)[:500], shuffled(shifted, seed))
                for seed in range(5)
            ),
            strict=True,
        )
        rows.append((name, median(delays), f"{kinds.count('shift')} of 5"))
    rows.append(("median", median(row[1] for row in rows), ""))
    show("Severity 3 (CIFAR, ResNet-20)", ["Corruption", "Rows to the alarm", "Called shift"], rows)


if __name__ == "__main__":
    run_parts(__doc__, by_name(long_streams, real_streams, video, corruptions))
