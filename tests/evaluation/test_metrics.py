import math

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score, roc_auc_score

import shiftguard as sg
from shiftguard.core.stats.ranks import auroc
from shiftguard.evaluation.metrics import evaluate, roc


@pytest.mark.parametrize("seed", range(8))
def test_metrics_match_scikit_learn_and_their_definitions(seed):
    random = np.random.default_rng(seed)
    known, unknown = (
        random.normal(at, 1, random.integers(5, 200)).round(seed % 3) for at in (0, 1)
    )
    truth, scores = np.r_[np.zeros(len(known)), np.ones(len(unknown))], np.r_[known, unknown]
    catching = np.sort(unknown)[::-1][math.ceil(0.95 * len(unknown)) - 1]
    keeping = np.sort(known)[math.ceil(0.95 * len(known)) - 1]
    assert {name: x.value for name, x in evaluate(known, unknown).items()} == pytest.approx(
        {
            "auroc": roc_auc_score(truth, scores),
            "aupr_unknown": average_precision_score(truth, scores),
            "aupr_known": average_precision_score(1 - truth, -scores),
            "known_flagged_at_95_caught": (known >= catching).mean(),
            "unknown_missed_at_95_kept": (unknown <= keeping).mean(),
        }
    )
    assert auroc(*map(torch.tensor, (known, unknown))) == pytest.approx(
        roc_auc_score(truth, scores)
    )


def test_intervals_cover_the_true_auroc():
    random, true = np.random.default_rng(0), 0.5 * (1 + math.erf(0.5))
    estimates = [
        evaluate(random.normal(0, 1, 150), random.normal(1, 1, 150))["auroc"] for _ in range(300)
    ]
    assert 0.9 <= np.mean([low <= true <= high for _, low, high in estimates]) <= 0.98


def test_unknown_sets_are_averaged_and_not_pooled():
    assert evaluate([1, 2], [3] * 100, [0])["auroc"].value == 0.5


def test_the_roc_curve_encloses_the_auroc():
    random = np.random.default_rng(0)
    known, unknown = random.normal(0, 1, 2000), random.normal(1, 1, 2000)
    flagged, caught = roc(known, unknown)
    assert np.trapezoid(caught, flagged) == pytest.approx(
        evaluate(known, unknown)["auroc"].value, abs=0.005
    )


def test_nan_is_refused():
    with pytest.raises(sg.ShiftguardError, match="NaN"):
        evaluate([0, np.nan], [1])
