import numpy as np
import pytest
import torch

import shiftguard as sg
from shiftguard.drift.betting import Bet, Bets
from shiftguard.drift.class_mix import mix_distances

from helpers import blobs, image_model, images

FEATURES, LABELS, HEAD = blobs(2000, classes=8, width=48)
STREAM, STREAM_LABELS, _ = blobs(3000, classes=8, width=48, seed=1)
SHIFTED = STREAM[1000:] + torch.linspace(0, 1.5, 48)


@pytest.fixture(scope="module")
def fitted():
    return sg.Guard(HEAD, detector="mahalanobis").fit((FEATURES, LABELS))


@pytest.fixture
def guard(fitted):
    fitted.reset()
    return fitted


@pytest.mark.parametrize("tied", [False, True])
def test_wealth_obeys_villes_bound_even_with_a_tiny_calibration_set(tied):
    random, crossed = np.random.default_rng(0), 0
    wagers = [Bet(0, sign, lambda z: np.exp(z / 2), 1) for sign in (1.0, -1.0)]
    for _ in range(400):
        values = random.normal(size=(2020, 1)).round(0 if tied else 9)
        wealth, _ = Bets.on(values[:20], wagers).play(values[20:], np.ones(1), np.arange(2000))
        crossed += wealth.max() >= np.log(4)
    assert 0 < crossed <= 400 / 4


def test_wealth_matches_a_loop_over_an_urn():
    values = np.random.default_rng(0).normal(size=(90, 1)) + (np.arange(90) > 60)[:, None]
    bets = Bets.on(values[:39], [Bet(0, 1.0, np.exp, 1)])
    edges, payoffs = bets.edges[0].numpy(), bets.payoffs[0].numpy()
    urn = np.bincount(np.searchsorted(edges, [*values[:39, 0], np.inf])).astype(float)
    wealth, expected = 0, []
    for row, value in enumerate(values[39:, 0]):
        stake, at = (
            (1 + row / 500) ** -0.5 - (1 + (row + 1) / 500) ** -0.5,
            np.searchsorted(edges, value),
        )
        wealth = (wealth + stake) * payoffs[at] / (payoffs @ urn / urn.sum())
        urn[at] += 1
        expected.append(np.log(wealth))
    played = [
        bets.play(x, np.ones(1), np.arange(len(x)))[0] for x in np.split(values[39:], [1, 20])
    ]
    np.testing.assert_allclose(np.concatenate(played), expected)


def test_the_mix_distance_is_that_of_the_class_shares():
    random, counts = np.random.default_rng(0), np.full(10, 1000)
    assert mix_distances(random.integers(10, size=256), 1, counts)[-1, 0] < 0.05
    two = mix_distances(random.integers(2, size=256), 1, counts)[-1, 0]
    assert two == pytest.approx(np.sqrt(2 * 0.4**2 + 8 * 0.1**2), abs=0.03)


def test_a_clean_stream_raises_nothing(guard):
    assert guard(STREAM).calibrated.all()
    assert not guard.drift.alarm and guard.drift.kind is None and guard.drift.rows == 3000


@pytest.mark.parametrize("batch", [1, 500])
def test_a_shift_is_found_dated_and_named(guard, batch):
    guard(STREAM[:1000])
    calibrated = torch.cat([guard(rows).calibrated for rows in SHIFTED[:150].split(batch)])
    assert guard.drift.alarm and guard.drift.kind == "shift" and abs(guard.drift.since - 1000) < 30
    assert not calibrated[60:].any()


def test_unknowns_are_told_from_a_shift(guard):
    rows = STREAM[:1000].clone()
    rows[::8] = 2 * torch.randn(125, 48).relu()
    guard(rows)
    assert guard.drift.alarm and guard.drift.kind == "unknowns"


def test_the_end_of_a_drift_restores_the_promise_and_keeps_the_alarm(guard):
    guard(SHIFTED)
    assert guard(STREAM[:1000]).calibrated[-300:].all()
    assert guard.drift.alarm and "ended" in str(guard.drift)


@pytest.mark.parametrize("rows", [STREAM_LABELS.argsort(stable=True), STREAM_LABELS == 3])
def test_a_change_of_class_mix_is_reported_and_is_no_alarm(guard, rows):
    guard(STREAM[rows])
    assert not guard.drift.alarm and guard.drift.kind == "class-mix"


def test_runs_of_near_duplicates_are_no_alarm(guard):
    frames = STREAM[:100].repeat_interleave(60, 0)
    guard(frames + 0.05 * torch.randn_like(frames))
    assert not guard.drift.alarm


def test_images_that_a_shift_makes_alike_are_not_taken_for_duplicates():
    guard = sg.Guard(image_model()).fit(images(400))
    guard(0.02 * images(200, seed=1)[0])
    assert guard.drift.alarm


def test_calibrating_accepts_the_new_normal():
    guard = sg.Guard(HEAD).fit((FEATURES, LABELS))
    guard(SHIFTED[:200])
    assert guard.calibrate(SHIFTED[200:1200])(SHIFTED[1200:]).calibrated.all()
    assert not guard.drift.alarm


@pytest.mark.parametrize("adapter", ["neo", "norm-stats"])
def test_the_monitor_sees_through_an_adapter_that_cures_the_drift(adapter):
    guard = sg.Guard(image_model(), adapter=adapter).fit(images(400))
    guard(images(400, seed=2)[0])
    guard(images(400, seed=1)[0] + 2)
    assert guard.drift.ongoing and guard.drift.kind == "shift" and guard.drift.rows == 800
