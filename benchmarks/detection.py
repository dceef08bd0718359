"""Detection quality: the default detector against single ones, and what each of its parts adds."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from statistics import mean

import torch
from settings import DINO
from trials import DESIGN, IMAGENET, RESERVED, SHIFTED_ROWS, Reader, with_logits

import shiftguard as sg
from shiftguard.core import Reference
from shiftguard.core.signals import ENCODER
from shiftguard.core.stats.ranks import auroc
from shiftguard.detectors import (
    FDBD,
    KNN,
    AutoDetector,
    Energy,
    Fold,
    GradPCA,
    MahalanobisPlusPlus,
    RelativeMahalanobis,
)
from shiftguard.detectors.auto.columns import feature_columns, inner_columns
from shiftguard.detectors.auto.kernel_probe import KernelProbe
from shiftguard.detectors.auto.taught import Taught
from shiftguard.detectors.auto.validation import ValidationSplit
from shiftguard.detectors.with_outliers import with_outliers
from shiftguard.modalities.corruptions import CORRUPTIONS

from common import (
    CIFAR_TRANSFORM,
    MINILM,
    RESNET_18,
    by_name,
    cifar_resnet,
    files,
    race,
    run_parts,
    show,
    table,
)

NOT_RANKED = {"auto", "former", "mcm", "ap-ood", "perplexity", "entropy"}
RESAMPLES = 300
SPARE_ROWS = 50  # of each kind, from which the outliers come


def singles():
    named = map(sg.detectors.registry.create, sorted({*sg.detectors.names()} - NOT_RANKED))
    variants = [Fold(0.2), GradPCA("sum"), KNN(k=1), KNN(k=10), RelativeMahalanobis(normalise=True)]
    return [x for x in named if not x.extra_passes] + variants


def scored(detector, trial):
    """For each unknown set, the scores of the known rows and of its rows."""
    known = detector.fit(trial.fitting).score(trial.known)
    return {name: (known, detector.score(rows)) for name, rows in trial.unknown.items()}


def value(pairs):
    return 100 * mean(auroc(*pair) for pair in pairs)


def resampled(pairs):
    """The mean AUROC of bootstrap samples. Pairs of one size get the same rows, so that the results
    can be subtracted. The splits share rows, so their errors are taken to add up in full."""
    random = torch.Generator().manual_seed(0)

    def drawn(scores):
        return scores[torch.randint(len(scores), scores.shape, generator=random)]

    return torch.tensor([[100 * auroc(*map(drawn, x)) for x in pairs] for _ in range(RESAMPLES)])


def interval(pairs, less=None):
    samples = resampled(pairs) - (resampled(less) if less else 0)
    half = 1.96 * float(samples.std(0).mean())
    return (
        f"{value(pairs) - value(less):+.1f} ± {half:.1f}"
        if less
        else f"{value(pairs):.1f} ± {half:.1f}"
    )


def saved(before, after):
    """The share of the error that is gone."""
    return 1 - (100 - after) / (100 - before)


def against_singles(title, settings, data):
    results = defaultdict(
        lambda: defaultdict(list)
    )  # by setting and detector, a pair for each split
    for setting, build in settings.items():
        for trial in build(data):
            alone, last = trial.without_encoder(), trial.last_layer()
            runs = {str(x): (x, last) for x in singles()}
            runs |= {"auto": (AutoDetector(), alone), "encoder": (AutoDetector(), trial)}
            runs |= {"kernel-probe": (KernelProbe(), last)} if trial.fitting.probed else {}
            for name, run in runs.items():
                with suppress(sg.UnsoundError):
                    for kind, pair in scored(*run).items():
                        several = len(trial.unknown) > 1
                        results[f"{setting}: {kind}" if several else setting][name].append(pair)
    rows, figures, names = [], [], [*map(str, singles())]
    for setting, found in results.items():
        best = max((x for x in names if x in found), key=lambda x: value(found[x]))
        single, auto, both = found[best], found["auto"], found["encoder"]
        gaps = [value([x]) - value([y]) for x, y in zip(auto, single, strict=True)]
        figures.append([*map(value, (single, auto, both))])
        rows.append(
            [
                setting,
                f"{value(single):.1f} `{best}`",
                interval(auto),
                interval(auto, single),
                " ".join(f"{x:+.1f}" for x in gaps),
                f"{saved(value(single), value(auto)):.0%}",
                f"{value(both):.1f}",
                interval(both, auto),
            ]
        )
    single, auto, both = (f"{mean(x):.1f}" for x in zip(*figures, strict=True))
    less = mean(saved(*row[:2]) for row in figures)
    rows.append(["Mean", single, auto, "", "", f"{less:.0%}", both, ""])
    header = ["AUROC", "Best single", "`auto`", "Gap", "Gap in each split", "Less error"]
    show(title, [*header, "With `encoder=`", "Gain"], rows)

    by_detector = [
        [name, *(f"{value(x[name]):.1f}" if name in x else "" for x in results.values())]
        for name in ("auto", "kernel-probe", *names)
    ]
    show(f"{title}: each detector", ["AUROC", *results], [x for x in by_detector if any(x[1:])])


def reserved(data):
    against_singles("Reserved data", RESERVED, data)


def design(data):
    against_singles("Design data", DESIGN, data)


def inner_layers(data):
    rows = []
    for setting, build in IMAGENET.items():
        trials = list(build(data))
        last = [scored(AutoDetector(), x.last_layer()) for x in trials]
        inner = [scored(AutoDetector(), x.without_encoder()) for x in trials]
        for kind in trials[0].unknown:
            before, after = ([x[kind] for x in found] for found in (last, inner))
            less = f"{saved(value(before), value(after)):.0%}"
            rows.append([f"{setting}: {kind}", interval(before), interval(after), less])
    show("Inner layers", ["AUROC", "Last layer", "With inner layers", "Less error"], rows)


def corruptions(data):
    reader, trials = Reader(data, 20, DINO), list(DESIGN["CIFAR-10, ResNet-20"](data))
    views = {"Last layer": "last_layer", "`auto`": "without_encoder"}
    detectors = {
        name: [AutoDetector().fit(getattr(x, view)().fitting) for x in trials]
        for name, view in views.items()
    } | {"With `encoder=`": [AutoDetector().fit(x.fitting) for x in trials]}
    rows, figures = [], []
    for name in CORRUPTIONS:
        sets = ("cifar/cifar10_test", SHIFTED_ROWS, name), ("ood224/dtd", 100, name)
        sets = [with_logits(reader(*x)[0], trials[0].head) for x in sets]
        found = [[tuple(map(x.score, sets)) for x in fitted] for fitted in detectors.values()]
        rows.append([name, *map(interval, found)])
        figures.append([*map(value, found)])
    rows.append(["Mean", *(f"{mean(x):.1f}" for x in zip(*figures, strict=True))])
    show("Under corruptions (CIFAR-10 ResNet-20, textures)", ["AUROC", *detectors], rows)


def _weak_encoders(trial):
    """What each one makes of a batch's signals."""
    random = torch.Generator().manual_seed(0)
    projection = torch.randn(trial.known.features.shape[1], 4, generator=random)
    encoders = {
        "Four directions": lambda x: x.features @ projection,
        "Noise": lambda x: torch.randn(len(x), 64, generator=random),
    }
    for name in inner_columns(trial.known)[:1]:
        encoders["An early layer"] = lambda x, name=name: x.extras[name]
    return encoders


def _gains(trial):
    """Of each encoder over `auto` alone, on each unknown set."""
    before = scored(AutoDetector(), trial.without_encoder())
    for name, encode in {"General": lambda x: x.extras[ENCODER], **_weak_encoders(trial)}.items():
        changed = trial.changed(lambda x, f=encode: replace(x, extras=x.extras | {ENCODER: f(x)}))
        after = scored(AutoDetector(), changed)
        yield from ((name, value([after[x]]) - value([before[x]])) for x in before)


def weak_encoders(data):
    rows, trials = [], [next(build(data)) for build in DESIGN.values()]
    for count in (45, 400):
        gains = defaultdict(list)
        for trial in trials:
            for name, gain in _gains(replace(trial, fitting=trial.fitting[torch.arange(count)])):
                gains[name].append(gain)
        rows.append([count, *(f"{mean(x):+.1f} ({min(x):+.1f})" for x in gains.values())])
    show("Weak encoders: the mean gain, and the worst", ["Fitting rows", *gains], rows)


def _kinds(trial):
    """The unknown sets, or the three largest of the classes that were left out."""
    if trial.unknown_labels is None:
        return trial.unknown
    largest = trial.unknown_labels.bincount().argsort(descending=True, stable=True)[:3]
    return {int(x): trial.unknown["classes"][trial.unknown_labels == x] for x in largest}


def _quality(detector, trial):
    """For each kind, the AUROC and the share that is caught at 5% false alarms."""
    known = detector.score(trial.known)
    scores = {name: detector.score(rows) for name, rows in trial.unknown.items()}
    return {
        name: 100 * torch.tensor([auroc(known, x), (x > known.quantile(0.95)).float().mean()])
        for name, x in scores.items()
    }


def _with(detector, fitting):
    """What `fit` makes of the outliers, without fitting the detector again."""
    if not isinstance(detector, AutoDetector):
        return with_outliers(detector, fitting)
    learnt = detector.restarted()
    learnt.taught = Taught.from_outliers(fitting, feature_columns(fitting.first))
    return learnt


def _taught(detector, trials):
    """By the number of outliers: the quality on their kind before and after, and others' losses."""
    own, losses = defaultdict(list), defaultdict(list)
    for trial in trials:
        kinds = _kinds(trial)
        trial = replace(trial, unknown={name: rows[SPARE_ROWS:] for name, rows in kinds.items()})
        before = _quality(detector.fit(trial.fitting), trial)
        for count, kind in product((10, SPARE_ROWS), kinds):
            fitting = replace(trial.fitting, outliers=Reference.of(kinds[kind][:count]))
            after = _quality(_with(detector, fitting), trial)
            own[count].append(torch.stack([before[kind], after[kind]]))
            losses[count] += [before[x] - after[x] for x in kinds if x != kind]
    return {count: (torch.stack(own[count]), torch.stack(losses[count])) for count in own}


def _gains_and_losses(own, losses):
    (before, caught_before), (after, caught) = own.mean(0).tolist()
    gains = f"{before:.1f} → {after:.1f}", f"{saved(before, after):.0%}"
    lost = (f"{x.mean():.1f} ({x.max():.1f})" for x in losses.T)
    return [*gains, f"{caught_before:.0f} → {caught:.0f}", *lost]


def outliers(data):
    rows, others = [], {x: DESIGN[x] for x in ("Fashion-MNIST, ResNet-18", "CIFAR-10, ResNet-20")}
    single = defaultdict(list)
    for setting, build in (RESERVED | IMAGENET | others).items():
        trials = [x.without_encoder() for x in build(data)]
        for count, found in _taught(AutoDetector(), trials).items():
            rows.append([setting, count, *_gains_and_losses(*found)])
        for detector in (Energy(), KNN()) if setting in RESERVED else ():
            for count, found in _taught(detector, trials).items():
                single[f"`{detector}`", count].append(found)
    header = ["Outliers", "That kind: AUROC", "Less error", "Caught, %"]
    header += ["Other kinds: AUROC lost", "Catch lost"]
    show("Outliers of one kind", ["Setting", *header], rows)
    rows = [
        [*key, *_gains_and_losses(*map(torch.cat, zip(*found, strict=True)))]
        for key, found in single.items()
    ]
    show("Outliers with other detectors, on the reserved data", ["Detector", *header], rows)


class Former(AutoDetector):
    """The first release's `auto`: the last layer alone and, under a probe, five fixed members."""

    name = "former"

    def wishes(self, model):
        return ()

    def fit(self, data):
        if not data.probed:
            return super().fit(data)
        members = [MahalanobisPlusPlus(), KNN(bank_size=5000), GradPCA(), FDBD(), Energy()]
        self.assemble(members, torch.ones(5), data, ValidationSplit.of(data))
        return self


def speed(data):
    cases = {
        "ResNet-20": (cifar_resnet(data), CIFAR_TRANSFORM, "cifar/cifar10_test", 2000, 512),
        "ResNet-18": (RESNET_18, None, "imagenet/val1k", 100, 32),
        "MiniLM": (MINILM, None, "text/clinc150_test", 2000, 256),
    }
    rows = []
    for name, (model, transform, dataset, normal, count) in cases.items():
        columns = table(data, dataset, slice(normal))
        inputs = (
            columns["text"][:count] if "text" in columns else files(data, dataset, slice(count))
        )
        guards = [sg.Guard(model, detector=x, preprocess=transform) for x in ("former", "auto")]
        times = race({x.detector.name: partial(x.fit(columns), inputs) for x in guards}, 9)
        old, new = (1000 * x / count for x in times.values())
        rows.append([name, f"{old:.3f}", f"{new:.3f}", f"{new / old - 1:+.1%}"])
    show("What `auto` costs", ["ms a row", "Last layer, fixed members", "`auto`", "More"], rows)


if __name__ == "__main__":
    parts = reserved, design, inner_layers, corruptions, weak_encoders, outliers, speed
    run_parts(__doc__, by_name(*parts))
