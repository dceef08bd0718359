import math

import numpy as np
import pytest
import torch

import shiftguard as sg
from shiftguard.evaluation import accuracy, diagnostics
from shiftguard.evaluation.stress.memory import MemoryMeter

from helpers import blobs, generator, image_model, images


@pytest.mark.parametrize("seed", range(5))
def test_calibration_error_matches_a_loop_over_bins(seed):
    random = np.random.default_rng(seed)
    confidence = np.r_[random.random(200), 1.0, 0.2, 0.2]  # on the edges, which close a bin
    correct = random.random(len(confidence)) < confidence**2
    expected = 0
    for low in range(15):
        inside = (confidence * 15 > low) & (confidence * 15 <= low + 1)
        if inside.any():
            expected += inside.mean() * abs(correct[inside].mean() - confidence[inside].mean())
    found = accuracy.calibration_error(torch.tensor(confidence), torch.tensor(correct))
    assert found == pytest.approx(expected)


def test_worst_group_ignores_rows_without_one():
    correct = torch.tensor([True, False, True, True, False])
    assert accuracy.worst_group(correct, ["a", "a", "b", "b", None]) == 0.5
    assert accuracy.worst_group(correct, [None] * 5) is None


@pytest.mark.parametrize("share", [0, 0.6, 1])
def test_oscr_counts_pairs(share):
    known, unknown = (torch.randint(8, (n,)).float() for n in (30, 20))
    correct = torch.rand(30) < share
    pairs = (known[:, None] < unknown) + 0.5 * (known[:, None] == unknown)
    expected = float((pairs * correct[:, None]).mean())
    assert accuracy.oscr(known, correct, unknown) == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(5))
def test_decomposition_follows_the_formulas(seed):
    clean, labels, _ = blobs(60, seed=seed, dtype=torch.float64)
    labels = 3 * labels  # with gaps
    shifted = 0.5 * clean + 1 + torch.randn(clean.shape, generator=generator(seed))
    overall = shifted.mean(0) - clean.mean(0)
    by_class = torch.stack(
        [shifted[labels == y].mean(0) - clean[labels == y].mean(0) - overall for y in labels]
    )
    found = diagnostics.decompose(clean, shifted, labels)
    total = (shifted - clean).square().sum(1).mean()
    assert sum(found.shares.values()) == pytest.approx(1)
    assert found.shares["global"] == pytest.approx(overall.square().sum() / total)
    assert found.shares["class"] == pytest.approx(by_class.square().sum(1).mean() / total)
    corrections = {"nothing": 0, "global": overall, "class": overall + by_class}
    for name, taken in (corrections | {"centroid": shifted.mean(0)}).items():
        pairs = list(zip(shifted - taken, clean, strict=True))
        cosine = np.mean([a @ h / a.norm() / h.norm() for a, h in pairs])
        gap = np.mean([abs(a.norm() - h.norm()) for a, h in pairs])
        assert found.likeness[name] == pytest.approx((cosine, gap))


def test_no_shift_has_no_shares():
    clean, labels, _ = blobs(20)
    assert set(diagnostics.decompose(clean, clean, labels).shares.values()) == {0}


def test_concentration_accumulates_the_largest_moves():
    moves = torch.tensor([[0, 0, -5.0], [1, 0, 2], [0, 1, 3], [4, 1, 0]])
    assert diagnostics.concentration(torch.ones(4, 3), 1 + moves).tolist() == [0.75, 1, 1]


def test_a_centroid_serves_the_shifts_that_resemble_its_own():
    features, labels, head = blobs(300)
    bias = head.bias + head.weight @ features.mean(0)
    centred, move = features - features.mean(0), 30 * head.weight[0]
    shifts = [
        diagnostics.Features(centred + scale * move, labels, head.weight, bias)
        for scale in (1, 1.01, -1)
    ]
    assert diagnostics.centroid_similarity(shifts)[0].tolist() == pytest.approx([1, 1, -1])
    reuse = diagnostics.centroid_reuse(shifts)
    for row, giver in enumerate(shifts):
        for column, taker in enumerate(shifts):
            logits = (taker.features - giver.features.mean(0)) @ head.weight.T + bias
            assert reuse[row, column] == pytest.approx((logits.argmax(1) == labels).double().mean())
    assert reuse[0, 1] > 0.9 and reuse[0, 2] < 0.5


def test_alignment_takes_the_prediction_from_the_logits():
    features = torch.tensor([[3.0, 0], [1, 0], [0, 2]])
    found = diagnostics.alignment(
        features, torch.tensor([0, 0, 0]), 2 * torch.eye(2), torch.tensor([0, 4.0])
    )
    root = math.sqrt(2)
    assert [group.tolist() for group in found.groups().values()] == [[0], [0, root], [root, 0]]


def test_features_of_a_model_outlive_further_training():
    model, (x, y) = image_model(), images(70)
    y[3] = -1
    found = diagnostics.features_of(model, (x, y))
    with torch.no_grad():
        expected = model(x[y >= 0])
        model[-1].weight.zero_()
    assert torch.equal(found.labels, y[y >= 0])
    logits = found.features @ found.weight.T + found.bias
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)


def test_unpaired_or_unlabelled_rows_are_refused():
    features, labels, head = blobs(10)
    with pytest.raises(sg.ShiftguardError, match="before and after"):
        diagnostics.concentration(features, features[:1])
    with pytest.raises(sg.ShiftguardError, match="one label a row"):
        diagnostics.decompose(features, features, labels[:5])
    with pytest.raises(sg.ShiftguardError, match="indices"):
        diagnostics.alignment(features, labels - 9, head.weight, head.bias)
    with pytest.raises(sg.ShiftguardError, match="labelled"):
        diagnostics.features_of(head, features)


def test_the_meter_counts_new_tensors_while_they_live():
    old = torch.zeros(1000)
    with MemoryMeter() as meter:
        old.view(10, 100).add_(1)
        assert meter.peak == 0
        kept = (old + 1) * 2
    assert (meter.peak, meter.held) == (2 * old.nbytes, kept.nbytes)
    del kept
    assert meter.held == 0
