"""Who owns what: the fitted parts never change, and one stream holds all that does."""

import pytest
import torch
from torch.utils.data import Dataset

import shiftguard as sg
from shiftguard.core.digests import digest

from helpers import assert_same_verdicts, blobs, image_model, images, text_model, texts, tokenizer

FEATURES, LABELS, HEAD = blobs(1000, classes=8, width=48)
SHIFTED = blobs(600, classes=8, width=48, seed=1)[0] + torch.linspace(0, 3, 48)


@pytest.mark.parametrize("adapter", [None, "neo", "auto"])
@pytest.mark.parametrize("detector", ["auto", "knn"])
def test_a_stream_changes_no_fitted_part(detector, adapter):
    guard = sg.Guard(HEAD, detector=detector, adapter=adapter).fit(FEATURES)
    before = digest(guard.fitted)
    guard(SHIFTED)
    assert guard.drift.alarm and digest(guard.fitted) == before


@pytest.mark.parametrize("adapter", ["neo", "auto"])
def test_without_its_adapter_a_guard_still_watches_for_drift(adapter):
    guard = sg.Guard(HEAD, adapter=adapter).fit(FEATURES)
    plain = guard.without_adapter()
    verdict = plain(SHIFTED)
    assert_same_verdicts(sg.Guard(HEAD).fit(FEATURES)(SHIFTED), verdict)
    assert plain.drift.alarm and not verdict.calibrated[64:].any()
    assert guard.adapter is not None and guard.drift.rows == 0


def test_a_threshold_that_was_set_through_a_correction_does_not_hold_without_it():
    guard = sg.Guard(HEAD, adapter="auto").fit(FEATURES)
    guard(SHIFTED[:200])
    guard.calibrate(SHIFTED[200:500])
    assert guard(SHIFTED[500:]).calibrated.all()
    with pytest.raises(sg.ShiftguardError, match="through its adapter"):
        guard.without_adapter()


class Counting(Dataset):
    def __init__(self, rows):
        self.rows, self.reads = rows, 0

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, at):
        self.reads += 1
        return self.rows[at]


JOBS = {
    "tokens are wished for": lambda: (text_model("encoder"), {"preprocess": tokenizer()}),
    "an adapter wants inputs": lambda: (image_model(), {"adapter": "eata"}),
    "gradients of a probe": lambda: (image_model(), {"detector": "odin", "head": "probe"}),
}


@pytest.mark.parametrize("job", JOBS)
def test_fit_reads_the_data_once(job):
    model, options = JOBS[job]()
    rows = texts(150)[0] if "preprocess" in options else list(zip(*images(150), strict=True))
    data = Counting(rows)
    guard = sg.Guard(model, **options).fit(data)
    assert data.reads == 150
    if "preprocess" not in options:
        again = sg.Guard(model, **options).fit(iter(rows))
        assert_same_verdicts(guard(rows[:20]), again(rows[:20]))
