import numpy as np
import pytest
import torch
from scipy.stats import binom

import shiftguard as sg
from shiftguard.calibration.threshold import Promise, Threshold

PROMISE = Promise(0.05, 0.9)


@pytest.mark.parametrize("rows", [50, 300, 5000])
@pytest.mark.parametrize("levels", [None, 200, 10])
def test_the_promised_share_holds_by_simulation(rows, levels):
    """Scores are uniform, or tied on a few levels, so each threshold's true share is known."""
    random, trials, shares = np.random.default_rng(0), 600, []
    for _ in range(trials):
        scores = random.integers(levels, size=rows) if levels else random.random(rows)
        cut = Threshold.fit(torch.tensor(scores).double(), PROMISE).score
        shares.append((levels - 1 - cut) / levels if levels else 1 - cut)
    kept = sum(share <= 0.05 for share in shares)
    assert binom.cdf(kept, trials, 0.9) > 0.01
    if levels is None:
        assert kept < 0.97 * trials, "the threshold is needlessly high"


@pytest.mark.parametrize("seed", range(5))
def test_p_values_count_ties_against_flagging(seed):
    torch.manual_seed(seed)
    calibration, scores = torch.randn(200).round(decimals=1), torch.arange(-40, 40) / 10
    threshold = Threshold.fit(calibration, PROMISE)
    p_value, unknown = threshold(scores)
    assert p_value.tolist() == [(1 + int((calibration >= s).sum())) / 201 for s in scores]
    assert torch.equal(unknown, p_value <= threshold.p_value)
    assert torch.equal(unknown, scores > threshold.score)


@pytest.mark.parametrize("promise", [PROMISE, Promise(0.01, 0.99), Promise(0.3, 0.5)])
def test_rows_needed_is_the_fewest_that_can_flag(promise):
    assert (promise.rank(promise.rows_needed - 1), promise.rank(promise.rows_needed)) == (0, 1)


@pytest.mark.parametrize("share", [0, 1.0, 5, "5%"])
def test_a_share_outside_zero_to_one_is_refused(share):
    with pytest.raises(sg.ShiftguardError, match="between 0 and 1"):
        Promise(share, 0.9)
