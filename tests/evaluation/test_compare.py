import pytest
import torch

import shiftguard as sg

from helpers import image_model, images

UNKNOWN = {
    "noise": 3 * torch.randn(40, 3, 16, 16),
    "flat": torch.randn(30, 3, 1, 1).expand(-1, -1, 16, 16),
}


def test_every_one_pass_detector_is_ranked_from_one_pass():
    model, rows = image_model(), []
    model.register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
    result = sg.compare(model, images(200), UNKNOWN)
    assert 270 <= sum(rows) <= 280  # a few rows go to finding the head
    aurocs = [standing.metrics["auroc"].value for standing in result.standings]
    assert aurocs == sorted(aurocs, reverse=True) and aurocs[0] > 0.95
    listed = set(result.to_pandas()["detector"])
    assert {"auto", "gradpca", "fold", "knn", "ash"} <= listed and "odin" not in listed


def test_figures_are_those_of_a_guard():
    known = images(50, seed=1)[0]
    result = sg.compare(image_model(), images(200), UNKNOWN["flat"], known=known, detectors="fdbd")
    guard = sg.Guard(image_model(), detector="fdbd").fit(images(200))
    assert result.best.caught == pytest.approx(guard(UNKNOWN["flat"]).unknown.float().mean().item())
    torch.testing.assert_close(result.best.known_scores, guard(known).score)


def test_unsound_detectors_are_listed_and_costly_ones_run_on_request():
    names = ["odin", "ash", "gaia"]
    result = sg.compare(image_model("vit"), images(100), UNKNOWN, detectors=names)
    assert [standing.detector for standing in result.standings] == ["odin"]
    assert "non-negative" in result.refused["ash"] and "BatchNorm" in repr(result)


def test_rows_that_were_fitted_on_are_not_measured_on():
    data = images(200)
    result = sg.compare(image_model(), data, UNKNOWN, known=data, detectors=["knn"])
    assert len(result.best.known_scores) == 100
