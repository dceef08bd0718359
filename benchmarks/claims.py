"""The claims of the FOLD and GradPCA papers, on our data."""

from statistics import mean, stdev

import torch
from settings import TUNING

import shiftguard as sg
from shiftguard.core.stats.ranks import auroc
from shiftguard.detectors import Fold, GradPCA

from common import CIFAR_TRANSFORM, by_name, cifar_resnet, run_parts, show, table

SETTINGS = ("CIFAR, ResNet-20", "ImageNet, ViT-Tiny", "ImageNet, ResNet-18")
ALPHAS = (0.1, 0.2, 0.4, 0.6, 0.8, 1.0)


def ranked(setting, detectors, **changes):
    data = {"held_out": setting.held_out, "train": setting.train, **changes}
    result = sg.compare(
        setting.model, unknown=setting.unknown, detectors=detectors, batch_size=2048, **data
    )
    return [100 * result[str(detector)].metrics["auroc"].value for detector in detectors]


def curvature(data):
    """The Hessian of the log-sum-exp with respect to the features, formed in full."""
    rows = []
    for name in SETTINGS[:2]:
        setting = TUNING[name](data)
        weight = setting.model.weight.double()
        for kind, features in {"in-distribution": setting.held_out[0], **setting.unknown}.items():
            hessians = [
                weight.T @ (p[:, None] * weight) - (p @ weight).outer(p @ weight)
                for p in setting.model(features[:300]).double().softmax(1)
            ]
            values = torch.linalg.eigvalsh(torch.stack(hessians))
            medians = values.sum(1).median(), values[:, -1].median()
            rows.append((name, kind, *(f"{x:.3g}" for x in medians)))
    show("Curvature (medians)", ["Setting", "Inputs", "Trace", "Largest eigenvalue"], rows)


def alphas(data):
    rows = []
    for name in SETTINGS:
        setting = TUNING[name](data)
        swept = ranked(setting, [*map(Fold, ALPHAS), Fold(), Fold(1e-9, divisor="none")])

        def logit_trace(features, head=setting.model):
            p = head(features).double().softmax(1)
            return (p * (1 - p)).sum(1)

        known = logit_trace(setting.held_out[0])
        on_logits = mean(100 * auroc(known, logit_trace(x)) for x in setting.unknown.values())
        rows.append((name, *(f"{x:.1f}" for x in (*swept, on_logits))))
    header = [*(f"α = {x}" for x in ALPHAS), "AutoFold", "Feature Hessian", "Logit Hessian"]
    show("FOLD's α, and the unnormalised traces (AUROC)", ["Setting", *header], rows)


def layers(data):
    paths = [(), ("layer3.2.conv2",), ("layer3.0.conv2",), ("layer2.2.conv2",)]
    detectors = [GradPCA(aggregation, path) for path in paths for aggregation in ("max", "sum")]
    unknown = {"near": "cifar/cifar100_test", "far": "ood224/dtd"}
    result = sg.compare(
        cifar_resnet(data),
        table(data, "cifar/cifar10_test", slice(1200)),
        {kind: table(data, name, slice(300)) for kind, name in unknown.items()},
        detectors=detectors,
        preprocess=CIFAR_TRANSFORM,
    )
    scores = iter(f"{100 * result[str(x)].metrics['auroc'].value:.1f}" for x in detectors)
    rows = [(path[0] if path else "the head", next(scores), next(scores)) for path in paths]
    show("GradPCA's layer (CIFAR, ResNet-20; AUROC)", ["Layer", "Top logit", "Sum"], rows)


def stability(data):
    setting, rows = TUNING[SETTINGS[0]](data), []
    known = setting.held_out[0][45:]
    for size in (100, 1000, 5000):
        draws = []
        for seed in range(5):
            drawn = torch.randperm(10000, generator=torch.Generator().manual_seed(seed))[:size]
            held_out, train = setting.held_out[0][:45], tuple(x[drawn] for x in setting.train)
            detectors = [GradPCA("max"), GradPCA("sum")]
            draws.append(ranked(setting, detectors, held_out=held_out, train=train, known=known))
        rows.append((size, *(f"{mean(x):.2f} ± {stdev(x):.2f}" for x in zip(*draws, strict=True))))
    show("GradPCA over five samples (CIFAR, ResNet-20; AUROC)", ["Rows", "Top logit", "Sum"], rows)


if __name__ == "__main__":
    run_parts(__doc__, by_name(curvature, alphas, layers, stability))
