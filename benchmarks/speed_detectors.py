"""Scoring and fitting at 1,000 classes, beside pytorch-ood and the literal definitions."""

import subprocess
import sys
from functools import partial
from subprocess import PIPE

import psutil
import torch
from pytorch_ood import detector as peer
from torch import nn

import shiftguard as sg
from shiftguard import detectors as ours
from shiftguard.core.head import Head

from common import peak_bytes, race, seconds, show

CLASSES, BATCH, AS_IS = 1000, 256, nn.Identity()


class Problem:
    """Non-negative features around class centres, which the head gets mostly right."""

    def __init__(self, width):
        torch.manual_seed(0)
        self.centres = torch.randn(CLASSES, width)
        self.layer = nn.Linear(width, CLASSES).requires_grad_(False)
        self.layer.weight.copy_((self.centres - self.centres.mean(1, True)) / width**0.5)
        self.head = Head(self.layer.weight.data, self.layer.bias.data)
        self.noise = width**0.5 / 4

    def rows(self, count):
        labels = torch.randint(CLASSES, (count,))
        noisy = self.centres[labels] + self.noise * torch.randn(count, self.centres.shape[1])
        return noisy.relu_(), labels

    def signals(self, features):
        return sg.Signals(features, self.layer(features))

    def reference(self, features, labels):
        return ours.Reference.of(self.signals(features), labels, self.head)

    def pairs(self):
        """Each detector beside the peer's, which is built when it is called for."""
        layer, weights = self.layer, (self.layer.weight, self.layer.bias)
        on_maps, half = (lambda maps: layer(maps.flatten(1))), layer.in_features // 2
        return [
            (ours.MSP(), lambda: peer.MaxSoftmax(layer)),
            (ours.MaxLogit(), lambda: peer.MaxLogit(layer)),
            (ours.Energy(), lambda: peer.EnergyBased(layer)),
            (ours.GEN(), lambda: peer.GEN(layer, M=100)),
            (ours.ReAct(), lambda: peer.ReAct(AS_IS, on_maps)),
            (ours.ASH(), lambda: peer.ASH(AS_IS, on_maps)),
            (ours.Scale(65), lambda: peer.SCALE(AS_IS, on_maps)),
            (ours.DICE(), lambda: peer.DICE(AS_IS, *weights, 0.9)),
            (ours.Mahalanobis(), lambda: peer.Mahalanobis(AS_IS)),
            (ours.RelativeMahalanobis(), lambda: peer.RMD(AS_IS)),
            (ours.KNN(k=50), lambda: peer.KNN(AS_IS)),
            (ours.ViM(half), lambda: peer.ViM(AS_IS, half, *weights)),
            (ours.NNGuide(k=10), lambda: peer.NNGuide(AS_IS, layer)),
            (ours.FDBD(), lambda: peer.fDBD(AS_IS, layer)),
            (ours.NCI(), lambda: peer.NCI(AS_IS, layer)),
        ]


def fit_peer(detector, features, labels):
    if hasattr(detector, "fit_features"):
        detector.fit_features(features, labels)
    elif hasattr(detector, "fit_feature_maps"):
        detector.fit_feature_maps(features[:, :, None, None], labels)
    return detector


def score_peer(detector, signals):
    if hasattr(detector, "predict_features"):
        return detector.predict_features(signals.features)
    if hasattr(detector, "predict_feature_maps"):
        return detector.predict_feature_maps(signals.features[:, :, None, None].clone())
    return detector.predict_logits(signals.logits)


def bare_products(detector, features):
    """The matrix products that a costly detector cannot do without."""
    width = features.shape[1]
    columns = {
        "mahalanobis": width + CLASSES,
        "relative-mahalanobis": 2 * width + CLASSES,
        "knn": 20_000,
        "nnguide": 20_000,
        "vim": width // 2,
    }.get(detector.name)
    return columns and partial(torch.mm, features, torch.randn(columns, width).T)


def scoring(data):
    for width in (768, 2048):
        problem, rows = Problem(width), []
        fitting, test = problem.rows(20_000), problem.signals(problem.rows(BATCH)[0])
        data = problem.reference(*fitting)
        for detector, build in problem.pairs():
            runs = {"ours": partial(detector.fit(data), test)}
            theirs = partial(score_peer, fit_peer(build(), *fitting), test)
            if bare := bare_products(detector, test.features):
                runs["bare"] = bare
            if "mahalanobis" in detector.name:  # it takes many seconds
                times = race(runs) | {"peer": seconds(theirs)}
            else:
                times = race(runs | {"peer": theirs})
            ms = [f"{1000 * times[name]:.2f}" for name in ("ours", "peer")]
            over_bare = f"{times['ours'] / times['bare']:.2f}" if bare else ""
            rows.append((detector.name, *ms, f"{times['peer'] / times['ours']:.1f}", over_bare))
        header = ["Detector", "Ours, ms", "pytorch-ood, ms", "Times faster", "Over bare products"]
        show(f"Scoring {BATCH} rows of {width} features", header, rows)


def fitting(data):
    problem, rows = Problem(768), []
    features, labels = problem.rows(100_000)
    data = problem.reference(features, labels)
    for detector, build in problem.pairs()[4:]:
        if detector.name in ("ash", "scale"):
            continue  # they have nothing to fit
        solved = "mahalanobis" in detector.name or detector.name == "vim"  # ours is in float64
        values = features.double() if solved and detector.name != "vim" else features
        own = seconds(partial(detector.fit, data[torch.arange(len(data))]))  # nothing is shared
        theirs = seconds(lambda build=build, values=values: fit_peer(build(), values, labels))
        rows.append((detector.name, f"{own:.2f}", f"{theirs:.2f}", f"{theirs / own:.1f}"))
    header = ["Detector", "Ours, s", "pytorch-ood, s", "Times faster"]
    show("Fitting on 100,000 rows of 768 features", header, rows)


def definitions(data):
    """GradPCA with an explicit basis is timed on 20 of its 999 axes, since all take 8 GB."""
    problem = Problem(2048)
    data, test = problem.reference(*problem.rows(20_000)), problem.signals(problem.rows(BATCH)[0])
    fold, gradpca = ours.Fold(0.2).fit(data), ours.GradPCA().fit(data)
    weight, row = problem.layer.weight, test.features[0]
    some_axes = torch.randn(20, weight.numel() + CLASSES)

    def hessian_trace():
        p = problem.layer(row / row.norm() ** 0.2).softmax(0)
        return (weight.T @ (p.diag() - p.outer(p)) @ weight).trace()

    @torch.enable_grad()
    def gradient():
        parameters = [x.detach().requires_grad_() for x in problem.layer.parameters()]
        top = nn.functional.linear(row, *parameters).max()
        return torch.cat([x.flatten() for x in torch.autograd.grad(top, parameters)])

    runs = {
        "fold": partial(fold, test),
        "gradpca": partial(gradpca, test),
        "hessian": hessian_trace,
        "gradient": gradient,
        "projection": partial(torch.mv, some_axes, gradient()),
    }
    times = race(runs)
    literal = {
        "fold": times["hessian"],
        "gradpca": times["gradient"] + times["projection"] * 999 / 20,
    }
    rows = [
        (
            name,
            f"{1000 * times[name] / BATCH:.3f}",
            f"{1000 * x:.0f}",
            f"{x / times[name] * BATCH:.0f}",
        )
        for name, x in literal.items()
    ]
    show("A row of 2,048 features", ["Detector", "Ours, ms", "Literal, ms", "Times faster"], rows)


def fit_in_this_process(detector, width, rows):
    """Prints what the process holds before `Guard.fit`, and the time of that."""
    problem = Problem(width)
    guard = sg.Guard(problem.layer, detector=detector, batch_size=1000)
    batches = torch.utils.data.DataLoader(
        range(rows // 1000), collate_fn=lambda _: problem.rows(1000)
    )
    before = psutil.Process().memory_info().rss
    print(before, seconds(lambda: guard.fit(batches)))


def memory(data):
    cases = [("gradpca", 2048, 100_000), ("auto", 256, 100_000), ("auto", 256, 1_000_000)]
    rows = []
    for case in cases:
        code = f"from speed_detectors import *; fit_in_this_process{case}"
        child = subprocess.Popen([sys.executable, "-c", code], cwd=sys.path[0], stdout=PIPE)
        peak, (before, taken) = peak_bytes(child), map(float, child.stdout.read().split())
        megabytes = (peak - before) / 1e6
        rows.append((case[0], case[1], f"{case[2]:,}", f"{megabytes:.0f}", f"{taken:.0f}"))
    show("Guard.fit on a stream", ["Detector", "Features", "Rows", "Peak MB", "Seconds"], rows)


PARTS = {"definitions": definitions, "scoring": scoring, "fitting": fitting, "fit-memory": memory}
