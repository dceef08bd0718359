"""The false-alarm promise on rows that repeat, come in groups, or are of one class."""

import logging

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import binom
from torch import nn

import shiftguard as sg
from shiftguard.calibration.threshold import Promise, Threshold

import traffic
from helpers import blobs, image_model, images, linear, text_model, texts, tokenizer
from traffic import World

RUNS = 8


def tensor(rows):
    return torch.tensor(rows).float()


def share(mask):
    return float(mask.float().mean())


@pytest.mark.parametrize("kind", traffic.KINDS, ids=lambda kind: kind.__name__)
def test_the_promise_holds_and_the_monitor_is_quiet(kind):
    runs = [traffic.run(kind, seed) for seed in range(RUNS)]
    assert sum(not run.holds for run in runs) <= binom.ppf(0.95, RUNS, 0.1)
    assert sum(run.alarm for run in runs) <= 1
    calibrated = np.mean([run.calibrated for run in runs])
    if kind is traffic.rare_class:
        assert calibrated < 0.05
    else:
        assert np.mean([run.flagged for run in runs]) < 0.05 and calibrated > 0.75


@pytest.mark.parametrize("sizes", ["equal", "geometric", "large ones score high"])
def test_the_bound_counts_groups(sizes):
    """A group's rows share a uniform score, so each threshold's true share of rows is known."""
    random, promise, kept = np.random.default_rng(0), Promise(0.05, 0.9), 0
    for _ in range(400):
        scores = random.random(300)
        rows = {
            "equal": np.full(300, 7),
            "geometric": random.geometric(0.2, 300),
            "large ones score high": 1 + 4 * (scores > 0.5),
        }[sizes]
        weights = torch.tensor(rows * rows.sum() / (rows @ rows))
        above = 1 - Threshold.fit(torch.tensor(scores), promise, weights).score
        kept += above * (5 / 3 if "large" in sizes else 1) <= 0.05
    assert binom.cdf(kept, 400, 0.9) > 0.01


@pytest.mark.parametrize("noise", [0.02, 0.1])
@pytest.mark.parametrize("seed", [2, 3, 10, 15])
def test_blank_frames_that_are_most_of_a_predicted_class(seed, noise):
    world = World(seed)
    held_out, stream = (traffic.with_blanks(world, count, noise) for count in (1000, 4000))
    guard = sg.Guard(world.model, batch_size=256).fit(tensor(held_out))
    flagged = guard(tensor(stream)).unknown
    assert 0.005 < share(flagged) < 0.06
    assert noise > 0.05 or not flagged[::8].any()


def test_frequent_inputs_cost_no_unknowns():
    world = World(0)
    held_out, odd = (
        tensor(traffic.stock_phrases(world).held_out),
        tensor(world.rows(500, noise=1.7)),
    )
    guard, plain = (sg.Guard(world.model).fit(x) for x in (held_out, held_out.unique(dim=0)))
    assert guard.fitted.rows.frequent == 3
    assert share(guard(odd).unknown) >= 0.95 * share(plain(odd).unknown) > 0.5


def test_stock_phrases_are_normal_also_after_saving_and_calibrating(tmp_path):
    def chat(rows, seed):
        stock = np.random.default_rng(seed).choice(["alpha", "beta", "eta"], rows)
        return [stock[at] if at % 7 == 0 else text for at, text in enumerate(texts(rows, seed)[0])]

    model = text_model("encoder")
    sg.Guard(model, preprocess=tokenizer()).fit(chat(700, 0)).save(tmp_path)
    guard = sg.load(tmp_path, model)
    verdict = guard(chat(1400, 1))
    assert share(verdict.unknown) < 0.05 and not verdict.unknown[::7].any()
    assert verdict.calibrated.all() and not guard.drift.alarm
    guard.calibrate(chat(700, 2))
    assert not guard(["alpha", "beta", "eta"]).unknown.any()


def test_black_frames_in_the_held_out_data_are_normal_until_nothing_else_comes():
    def camera(rows, seed):
        return images(rows, seed)[0].index_fill(0, torch.arange(0, rows, 8), 0)

    guard = sg.Guard(image_model()).fit(camera(800, 0))
    assert share(guard(camera(1600, 1)).unknown) < 0.05 and not guard.drift.alarm
    guard(torch.zeros(300, 3, 16, 16))
    assert guard.drift.alarm and guard.drift.kind == "frozen"


@pytest.mark.parametrize("detector", ["auto", "knn"])
@pytest.mark.parametrize("named", [False, True])
def test_the_frames_of_a_video_stay_on_one_side(named, detector):
    scenes = images(100)[0].repeat_interleave(10, 0)
    frames = (scenes + 0.05 * torch.randn_like(scenes))[order := torch.randperm(1000)]
    data = sg.Data(frames, groups=order // 10) if named else frames
    guard = sg.Guard(image_model(), detector=detector).fit(data)
    assert guard.fitted.rows.groups in (49, 50)
    assert share(guard(images(1000, seed=1)[0]).unknown) < 0.05


def test_a_group_column_is_used_and_can_be_ignored():
    words = texts(300)[0]
    table = pd.DataFrame({"text": words, "Group": [f"site {at % 3}" for at in range(300)]})
    guard = sg.Guard(text_model(), preprocess=tokenizer())
    with pytest.raises(sg.ShiftguardError, match=r"form 3 groups.*groups=False"):
        guard.fit(table)
    assert guard.fit(sg.Data(table, groups=False)).fitted.rows.groups > 100


def test_too_few_videos_are_refused_and_tight_classes_are_not():
    world = World(0)
    with pytest.raises(sg.ShiftguardError, match="20 sets of copies or near-duplicates"):
        sg.Guard(nn.Identity()).fit(tensor(world.frames(np.full(20, 20), 0.05)[0]))
    for model in (world.model, nn.Identity()):
        rows = sg.Guard(model).fit(tensor(world.rows(200, noise=0.1))).fitted.rows
        assert rows.groups >= 0.95 * rows.calibration


@pytest.mark.parametrize("named", [False, True])
def test_other_frames_of_a_calibration_video_are_dropped_from_train(named):
    world = World(0)
    frames, group = world.frames(np.full(200, 5), 0.05)
    held_out, train = (np.arange(1000) % 5 == 0), (np.arange(1000) % 5 > 0)
    data = [
        sg.Data(tensor(frames[rows]), groups=group[rows] if named else True)
        for rows in (held_out, train)
    ]
    guard = sg.Guard(world.model, detector="knn").fit(data[0], train=data[1])
    assert (
        guard.fitted.rows.fitting == 500 and share(guard(tensor(world.rows(2000))).unknown) < 0.06
    )


def test_more_rows_than_are_grouped_at_once(monkeypatch):
    monkeypatch.setattr("shiftguard.guard.splitting._PLENTY", 200)
    flagged = []
    for world in map(World, range(RUNS)):
        frames = tensor(world.frames(np.full(300, 8), 0.05)[0])
        guard = sg.Guard(world.model, detector="knn").fit(frames)
        flagged.append(share(guard(tensor(world.rows(2000))).unknown))
    assert sum(x > 0.05 for x in flagged) <= binom.ppf(0.95, RUNS, 0.1) and np.mean(flagged) < 0.035


def test_a_hard_class_is_scaled_in_the_exported_graph_too(tmp_path):
    import onnxruntime

    world = World(0)
    held_out = tensor(traffic.hard_class(world).held_out)
    held_out[::10] = held_out[0]
    guard = sg.Guard(world.model).fit(held_out)
    assert guard.fitted.threshold.scales and guard.fitted.threshold.frequent
    guard.export(tmp_path / "guard.onnx")
    rows = torch.cat([held_out[:1], tensor(world.rows(300))])
    session = onnxruntime.InferenceSession(tmp_path / "guard.onnx")
    (p_value,) = session.run(["p_value"], {"input": rows.numpy()})
    np.testing.assert_allclose(p_value, guard(rows).p_value, atol=0.002)


@pytest.mark.parametrize("kind", ["cnn", "group-norm", "vit"])
def test_pixels_of_the_wrong_range_are_flagged(kind):
    class Standardising(nn.Module):
        def forward(self, pixels):
            return 8 * (pixels - 0.5)

    model = nn.Sequential(Standardising(), image_model(kind))
    pixels = (images(600)[0] / 8 + 0.5).clamp(0, 1)
    guard = sg.Guard(model).fit(pixels[:400])
    for wrong in (255 * pixels[400:], 255 * torch.rand_like(pixels[400:])):
        assert share(guard(wrong).unknown) > 0.95


@pytest.mark.parametrize("factor", [0.01, 255])
def test_no_member_of_auto_cancels_an_extreme_row(factor):
    features, labels, head = blobs(1000)
    guard = sg.Guard(head).fit((features[:800], labels[:800]))
    assert guard(factor * features[800:]).unknown.all()
    assert share(guard(features[:800]).unknown) < 0.05  # their distances are extremely low


def test_calibrate_reports_the_move_and_refuses_a_model_that_guesses(caplog):
    features, labels, head = blobs(2000)
    guard = sg.Guard(head).fit((features[:1000], labels[:1000]))
    before = guard.fitted.threshold.score
    guesses = torch.where(torch.rand(1000) < 0.08, labels[1000:], torch.randint(5, (1000,)))
    with pytest.raises(sg.ShiftguardError, match=r"gets 2\d\.\d% of these 1,000.*chance is 20.0%"):
        guard.calibrate((features[1000:], guesses))
    assert guard.fitted.threshold.score == before
    with caplog.at_level(logging.WARNING, "shiftguard"):
        move = guard.calibrate((features[1000:] + torch.randn(1000, 12), labels[1000:])).last_move
    assert move.before == before < move.after == guard.fitted.threshold.score
    assert move.flagged_before > 0.1 and move.accuracy > 0.8 and str(move) in caplog.text


def test_compare_measures_false_alarms_on_other_rows():
    features, _, head = blobs(800)
    result = sg.compare(head, features, features + 3)
    assert len({standing.false_alarms for standing in result.standings}) > 3
    assert sg.compare(head, features, features + 3, known=features).best.false_alarms is None


@pytest.mark.parametrize("seed", range(3))
def test_the_first_rows_of_groups_do_not_stand_for_all(seed):
    """A dialogue opens in its own way, and two speakers take turns."""
    world = World(seed)

    def dialogues(count):
        rows, group = world.frames(np.full(count, 8), 0.8)
        rows[::8] += 1.5 * (np.arange(traffic.WIDTH) % 2)
        rows[1::2, :10] += 2
        return tensor(rows), group

    held_out, group = dialogues(250)
    guard = sg.Guard(world.model).fit(sg.Data(held_out, groups=group))
    assert guard(dialogues(200)[0]).calibrated.all() and not guard.drift.alarm
    guard(dialogues(400)[0][::8])
    assert guard.drift.alarm


@pytest.mark.parametrize("collapsed", [False, True])
def test_many_tight_classes_are_no_near_duplicates(collapsed):
    class Snap(nn.Module):
        """Pulls each row to its class's centre, as training with label smoothing does."""

        def forward(self, rows):
            return torch.lerp(rows, centres[torch.cdist(rows, centres).argmin(1)], 0.9).relu()

    centres, labels = 2 * torch.randn(60, 32), torch.arange(900) % 60
    rows = centres[labels] + (1 if collapsed else 0.1) * torch.randn(900, 32)
    model = Snap() if collapsed else linear(centres, -centres.square().sum(1) / 2)
    guard = sg.Guard(model, task="embedding" if collapsed else None).fit(rows)
    assert guard.fitted.rows.groups == guard.fitted.rows.calibration == 450


@pytest.mark.parametrize("seed", range(3))
def test_inputs_of_a_few_hundred_values_raise_no_alarm(seed):
    torch.manual_seed(seed)
    guard = sg.Guard(nn.Linear(2, 3)).fit((3 * torch.randn(600, 2)).round())
    assert share(guard((3 * torch.randn(3000, 2)).round()).unknown) < 0.05 and not guard.drift.alarm


def test_clips_in_their_order_are_groups_even_if_they_move_fast():
    frames = [torch.randn(100, 32)]
    for _ in range(9):
        frames.append(0.9 * frames[-1] + 0.19**0.5 * torch.randn(100, 32))
    guard = sg.Guard(nn.Identity()).fit(torch.stack(frames, 1).flatten(0, 1))
    assert 45 <= guard.fitted.rows.groups <= 60
    assert share(guard(torch.randn(2000, 32)).unknown) < 0.05 and not guard.drift.alarm
