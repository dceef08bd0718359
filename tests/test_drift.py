import numpy as np
import pytest
import torch

import shiftguard as sg
from shiftguard.drift.betting import Bet, Bets
from shiftguard.drift.class_mix import mix_distances

from helpers import assert_same_verdicts, blobs, image_model, images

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


@pytest.mark.parametrize(("contrast", "batch"), [(0.25, 1), (0.25, 64), (0.1, 10)])
def test_collapsed_features_of_images_with_like_layouts_are_a_shift(contrast, batch):
    guard = sg.Guard(image_model("vit")).fit(images(400))
    for rows in (contrast * images(128, seed=1)[0] + 0.7).split(batch):
        guard(rows)
    assert guard.drift.kind == "shift" and guard.drift.alarm


@pytest.mark.parametrize("seed", range(3))
def test_long_still_scenes_are_no_collapse(seed):
    guard = sg.Guard(image_model("vit")).fit(images(400))
    frames = images(8, seed=seed + 1)[0].repeat_interleave(100, 0)
    guard(frames + 0.05 * torch.randn_like(frames))
    assert not guard.drift.alarm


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


def rows_to_alarm(guard, rows):
    guard.reset()
    for seen, batch in enumerate(rows.split(5), 1):
        guard(batch)
        if guard.drift.alarm:
            return 5 * seen
    return np.inf


@pytest.mark.parametrize("direction", [torch.ones(48), torch.linspace(-2, 2, 48)])
def test_a_larger_shift_is_never_found_later(guard, direction):
    sizes = (1, 2, 5, 20, 1000)
    delays = [rows_to_alarm(guard, STREAM[:300] + size * direction) for size in sizes]
    assert delays == sorted(delays, reverse=True) and delays[0] < 100


@pytest.mark.parametrize("factor", [0.3, 0.02, 1e-4])
def test_features_that_shrink_are_no_repeats(guard, factor):
    assert rows_to_alarm(guard, factor * STREAM[:300]) <= 20


@pytest.mark.parametrize("batch", [1, 64])
@pytest.mark.parametrize("every", [1, 2])
def test_a_frozen_source_has_an_alarm_of_its_own(guard, batch, every):
    guard(STREAM[:100])
    rows = STREAM[100:500].clone()
    rows[::every] = STREAM[0] + 0.01 * torch.randn(400 // every, 48)
    calibrated = torch.cat([guard(some).calibrated for some in rows.split(batch)])
    assert guard.drift.ongoing and guard.drift.kind == "frozen" and guard.drift.since <= 100
    assert not calibrated[-64:].any()
    assert guard(STREAM[500:900]).calibrated[-100:].all() and guard.drift.alarm


@pytest.mark.parametrize("adapter", [None, "tent", "auto"])
@pytest.mark.parametrize("frame", [torch.zeros(3, 16, 16), images(400)[0][0]], ids=["black", "old"])
def test_a_frozen_camera_is_found(frame, adapter):
    guard = sg.Guard(image_model(), adapter=adapter).fit(images(400))
    guard(frame.expand(300, -1, -1, -1))
    assert guard.drift.alarm and guard.drift.kind == "frozen"


def test_a_slow_video_is_not_frozen(guard):
    steps = torch.linspace(0, 1, 600)[:, None]
    guard(torch.lerp(STREAM[STREAM_LABELS == 0][0], STREAM[STREAM_LABELS == 0][1], steps))
    assert guard.drift.kind != "frozen"


@pytest.mark.parametrize("share", [0.5, 0.25])
@pytest.mark.parametrize("seed", range(3))
def test_a_new_class_that_passes_for_a_known_one_is_an_alarm(guard, seed, share):
    random = torch.Generator().manual_seed(seed)
    rows, own = STREAM[:1000].clone(), blobs(9000, classes=8, width=48, seed=5 + seed)
    new = torch.rand(1000, generator=random) < share
    rows[new] = own[0][own[1] == seed][: int(new.sum())]
    guard(rows)
    assert not guard.drift.alarm
    guard.reset()
    rows[new] += 0.4 * torch.randn(48, generator=random)
    assert (guard(rows).label[new] == seed).all() and guard.drift.alarm


@pytest.mark.parametrize("held_out", [200, 2000])
@pytest.mark.parametrize("seed", range(4))
def test_the_promise_returns_soon_after_a_burst(seed, held_out):
    guard = sg.Guard(HEAD).fit(FEATURES[:held_out])
    rows = STREAM[700 * seed :][:800]
    guard(rows[:100])
    guard(4 * torch.rand(15, 48, generator=torch.Generator().manual_seed(seed)))
    calibrated = guard(rows[100:]).calibrated
    assert guard.drift.alarm and calibrated[300:].all()


def test_a_lasting_trickle_of_unknowns_stays_outside_the_promise(guard):
    rows = STREAM.clone()
    rows[::8] = 2 * torch.randn(375, 48).relu()
    assert not guard(rows).calibrated[500:].any()


def test_the_held_out_data_itself_is_no_drift():
    guard = sg.Guard(HEAD, detector="knn").fit(FEATURES)
    assert guard(FEATURES).calibrated.all() and not guard.drift.alarm


@pytest.mark.parametrize("adapter", [None, "neo", "auto"])
def test_the_stream_is_saved_only_on_request(adapter, tmp_path):
    guard = sg.Guard(HEAD, adapter=adapter).fit(FEATURES)
    guard(SHIFTED)
    guard.save(tmp_path / "fresh"), guard.save(tmp_path / "going", stream=True)
    fresh, going = (sg.load(tmp_path / name, HEAD) for name in ("fresh", "going"))
    assert guard.drift.alarm and going.drift.status() == guard.drift.status()
    assert fresh.drift.rows == 0 and not fresh.drift.alarm
    guard.reset()
    assert_same_verdicts(guard(STREAM[:200]), fresh(STREAM[:200]))


@pytest.mark.parametrize("adapter", ["neo", "auto"])
def test_an_adapter_that_the_threshold_was_set_through_is_always_saved(adapter, tmp_path):
    guard = sg.Guard(HEAD, adapter=adapter).fit(FEATURES)
    guard(SHIFTED[:300])
    guard.adapter.frozen = adapter == "neo"
    guard.calibrate(SHIFTED[300:1000]).save(tmp_path)
    verdict = sg.load(tmp_path, HEAD)(SHIFTED[1000:])
    assert_same_verdicts(guard(SHIFTED[1000:]), verdict)
    assert verdict.calibrated.all()


@pytest.mark.parametrize(("sources", "frozen"), [(5, 5), (4, 1), (8, 8), (8, 1)])
def test_a_loop_of_inputs_or_one_frozen_camera_of_several_is_found(guard, sources, frozen):
    rows = STREAM[:800].clone()
    for source in range(frozen):
        rows[source::sources] = rows[source].clone()
    assert not guard(rows).calibrated[-200:].any() and guard.drift.kind == "frozen"


@pytest.mark.parametrize("seed", range(4))
def test_moving_scenes_are_no_alarm(guard, seed):
    """Each frame is a step from the last, and as likely as any other row."""
    frames, labels = [STREAM[150 * seed :][:150]], STREAM_LABELS[150 * seed :][:150]
    means = torch.stack([FEATURES[label == LABELS].mean(0) for label in labels])
    for step in range(9):
        other = blobs(3000, classes=8, width=48, seed=10 + step)
        fresh = torch.stack([other[0][other[1] == x][at] for at, x in enumerate(labels)])
        frames.append(means + 0.9 * (frames[-1] - means) + 0.19**0.5 * (fresh - means))
    guard(torch.stack(frames, 1).flatten(0, 1))
    assert not guard.drift.alarm
