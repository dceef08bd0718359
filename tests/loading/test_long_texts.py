"""AP-OOD scores a very long text in pieces, with the result that it would give the whole."""

import pytest
import torch
from loading.zoo import WORDS

import shiftguard as sg
from shiftguard.detectors import APOOD
from shiftguard.detectors.ap_ood import detector, heads
from shiftguard.models.pooling import Pooling

from helpers import FOREIGN, text_model, texts, tokenizer


@pytest.mark.parametrize("unit_length", [False, True])
@pytest.mark.parametrize("method", [APOOD(), APOOD.paper(steps=5)], ids=str)
def test_pieces_give_the_score_and_explanation_of_the_whole(method, unit_length, monkeypatch):
    guard = sg.Guard(text_model("encoder"), preprocess=tokenizer(), detector=method)
    guard.model.pooling = Pooling("mean", normalise=unit_length)
    guard.fit(texts(120)[0])
    inputs = guard.model.modality.prepare(["cat", " ".join(WORDS + FOREIGN + WORDS[:9]), "red"])[0]
    with torch.no_grad():
        signals = guard.model(inputs, guard.detector.needs(guard.model))
    whole = guard.detector(signals), guard.detector.explain(signals).values

    monkeypatch.setattr(detector, "_LONG", 20)
    monkeypatch.setattr(detector, "_PIECE", 7)
    sizes, scores = [], heads._scores
    monkeypatch.setattr(heads, "_scores", lambda x, y: sizes.append(len(x.values)) or scores(x, y))
    pieces = guard.detector(signals), guard.detector.explain(signals).values
    torch.testing.assert_close(pieces, whole, rtol=1e-3, atol=1e-4)
    assert max(sizes) == 7


@pytest.mark.parametrize("method", [APOOD(), APOOD.paper(steps=5)], ids=str)
def test_fitting_reads_only_the_start_of_a_very_long_text(method, monkeypatch):
    monkeypatch.setattr(detector, "_LONG", 32)  # two windows
    rows, start = texts(120)[0], " ".join(WORDS[:28])

    def scores(ending):
        guard = sg.Guard(text_model("encoder"), preprocess=tokenizer(), detector=method)
        return guard.fit(rows, train=[f"{start} {' '.join(ending * 30)}"])(rows[:9]).score

    torch.testing.assert_close(scores(FOREIGN), scores(WORDS[:9]), rtol=1e-3, atol=1e-4)
