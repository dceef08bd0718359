"""Every detector uses the outliers of `fit`, at a bounded cost to unknown rows of other kinds."""

from dataclasses import replace

import pytest
import torch

import shiftguard as sg
from shiftguard.core import Reference, Signals
from shiftguard.core.signals import ENCODER
from shiftguard.core.stats.ranks import auroc
from shiftguard.detectors import KNN, AutoDetector, Energy, RelativeMahalanobis, WithEncoder
from shiftguard.detectors.auto.taught import Taught
from shiftguard.detectors.with_outliers import with_outliers

from helpers import blobs, generator, reference, signals

NORMAL, LABELS, HEAD = blobs(1000, width=32)
KNOWN = blobs(1000, width=32, seed=1)[0]
# The head is surer of these than of any normal row.
CONFIDENT = 2.5 * NORMAL[LABELS == 0].mean(0) + 0.5 * torch.rand(200, 32, generator=generator(2))
DATA = reference(NORMAL, LABELS, HEAD.weight, HEAD.bias)
TAUGHT = replace(DATA, outliers=Reference.of(signals(DATA, CONFIDENT[:20])))
# These learn from outliers by themselves, or need a model.
OTHERS = {"auto", "ap-ood", "perplexity", "entropy", "odin", "gaia", "adascale", "patchcore"}


@pytest.mark.parametrize("name", sorted({*sg.detectors.names()} - OTHERS))
def test_every_detector_learns_and_changes_few_other_scores(name):
    plain = sg.detectors.registry.create(name)
    learnt = with_outliers(plain.fit(TAUGHT), TAUGHT)
    known, unknown = signals(DATA, KNOWN), signals(DATA, CONFIDENT[20:])
    assert (learnt.score(unknown) > learnt.score(known).quantile(0.97)).all()
    assert (learnt.score(known) >= plain.score(known)).all()
    assert (learnt.score(known) == plain.score(known)).float().mean() > 0.92
    assert str(learnt) == name
    raised = learnt.contributions(unknown)["like the known outliers"]
    torch.testing.assert_close(raised, learnt.score(unknown) - plain.score(unknown))


def test_a_detector_that_reads_the_outliers_is_not_taught_twice():
    unlabelled = replace(TAUGHT, labels=0 * LABELS)
    for detector, data in (AutoDetector(), TAUGHT), (RelativeMahalanobis(), unlabelled):
        assert with_outliers(detector.fit(data), data) is detector
    assert with_outliers(detector := Energy(), DATA) is detector


def test_outliers_that_only_the_encoder_tells_apart():
    def rows(count, seed, step=0.0):
        encoded = torch.randn(count, 8, generator=generator(seed))
        encoded[:, 0] = encoded[:, 0] * (0.2 if step else 1) + step
        return Signals(
            torch.randn(count, 8, generator=generator(seed + 9)), None, {ENCODER: encoded}
        )

    data = replace(Reference.of(rows(600, 0)), outliers=Reference.of(rows(50, 1, 3.5)))
    plain = WithEncoder(KNN()).fit(data)
    learnt, known, unknown = with_outliers(plain, data), rows(600, 2), rows(300, 3, 3.5)
    before, after = (1 - auroc(x.score(known), x.score(unknown)) for x in (plain, learnt))
    assert after < before / 2
    bare = Signals(known.features)
    assert torch.equal(learnt.score(bare), plain.score(bare))


@pytest.mark.parametrize("rows", [2, 10])
def test_a_detector_that_needs_all_of_its_rows_learns_too(rows):
    few = reference(NORMAL[:rows], torch.arange(rows) % 5, HEAD.weight, HEAD.bias)
    data = replace(few, outliers=TAUGHT.outliers)
    plain = (RelativeMahalanobis() if rows == 10 else Energy()).fit(data)
    unknown = signals(DATA, CONFIDENT[20:])
    assert (with_outliers(plain, data).score(unknown) > plain.score(unknown)).all()


def test_compare_teaches_every_detector():
    def caught(**given):
        found = sg.compare(HEAD, (NORMAL, LABELS), CONFIDENT[20:], detectors="energy", **given)
        return found["energy"].caught

    assert (caught(), caught(outliers=CONFIDENT[:20])) == (0, 1)


@pytest.mark.parametrize(("count", "step"), [(10, 6.0), (50, 6.0), (50, 3.0)])
def test_the_lift_takes_few_of_the_false_alarms(count, step):
    """Whatever the detector, here one whose scores are noise with an interquartile range of 1."""
    taken = []
    for seed in range(4):
        normal, known, outliers = (
            torch.randn(rows, 16, generator=generator(3 * seed + at))
            for at, rows in enumerate((1000, 10_000, count))
        )
        outliers[:, 0] += step
        data = replace(Reference.of(Signals(normal)), outliers=Reference.of(Signals(outliers)))
        lift = Taught.from_outliers(data, ())(Signals(known))
        own = torch.randn(len(known), generator=generator(99)) / 1.349
        taken.append(1 - (own > (own + lift).quantile(0.95)).float().mean() / 0.05)
    assert sum(taken) / len(taken) < 0.06


def test_a_lift_that_was_saved_without_a_bound_keeps_its_shape():
    new = Taught.from_outliers(TAUGHT, ())
    old = Taught((), new.spreads, new.regression, 0.1, 0.2, 1.0)
    predicted = new.regression(CONFIDENT / new.spreads[0])[:, 0]
    assert torch.equal(old(Signals(CONFIDENT)), 2.5 * ((predicted - 0.1) / 0.2).relu().asinh())
