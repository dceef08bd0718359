"""Each method against the outputs of its reference code."""

import pytest
import torch
from torch.nn import functional as F

import shiftguard as sg
from shiftguard.adapters import Eata, Nctta, Sar, T3a, Tent

from helpers import oracle, oracle_model

NCTTA_CASES = {
    "infonce": {"k": 10},
    "k3": {"k": 3, "alpha": 0.5},
    "k1": {"k": 1, "alpha": 1},
    "l2": {"k": 3, "alignment": "l2"},
    "triplet": {"k": 3, "alignment": "triplet", "margin": 0.4},
    "hinge": {"k": 3, "alignment": "hinge"},
    "empty": {"k": 10, "coast": True},
}


def assert_matches(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-9)


def assert_final_weights(adapter, tensors, prefix=""):
    assert len(adapter.named_weights()) == 4
    for name, value in adapter.named_weights().items():
        assert_matches(value, tensors[f"{prefix}final.{name}"])


def assert_follows(model, tensors):
    for t in range(3):
        assert_matches(model(tensors[f"x.{t}"]), tensors[f"{t}.logits"])


@pytest.mark.parametrize("kept", [0.0, 1.0], ids=["two-passes", "one-pass"])
@pytest.mark.parametrize("case", NCTTA_CASES)
def test_nctta(case, kept):
    tensors = oracle("nctta")
    model = sg.adapt(oracle_model(tensors), Nctta(lr=1e-3, **NCTTA_CASES[case]))
    for t in range(3):
        model.adapter.kept = kept
        model.adapter.entropy_limit = 0 if (case, t) == ("empty", 1) else 0.4
        assert_matches(model(tensors[f"x.{t}"]), tensors[f"{case}.{t}.logits"])
    assert_final_weights(model.adapter, tensors, f"{case}.")


@pytest.mark.parametrize("case", NCTTA_CASES)
def test_ncttas_target_and_alignment(case):
    tensors = oracle("nctta")
    network, x = oracle_model(tensors), tensors["x.0"]
    model = sg.adapt(network, Nctta(**NCTTA_CASES[case]))
    logits, adapter = model(x), model.adapter
    unit = F.normalize(network[:-1](x), dim=1)
    cosines = unit @ adapter.directions.T
    top, q = adapter.target(cosines, logits)
    assert torch.equal(top, tensors[f"{case}.0.topk"])
    assert_matches(q, tensors[f"{case}.0.q"])
    assert_matches(adapter.misalignment(unit, cosines, top, q), tensors[f"{case}.0.align"])


def test_tent():
    tensors = oracle("tent")
    model = sg.adapt(oracle_model(tensors), Tent(lr=0.05))
    assert_follows(model, tensors)
    assert_final_weights(model.adapter, tensors)


def test_eata():
    tensors = oracle("eata")
    adapter = Eata(lr=0.05, similarity_limit=0.4, beta=50)
    model = sg.adapt(oracle_model(tensors), adapter, held_out=tensors["x_source"], batch_size=16)
    assert_follows(model, tensors)
    assert_final_weights(model.adapter, tensors)
    for name, value in model.adapter.network.named(model.adapter.fisher).items():
        assert_matches(value, tensors[f"fisher.{name}"])


def test_sar():
    tensors = oracle("sar")
    model = sg.adapt(oracle_model(tensors), Sar(lr=0.05, trains="norms", restart_below=0.2))
    assert_follows(model, tensors)
    assert_final_weights(model.adapter, tensors)


def test_t3a():
    tensors = oracle("t3a")
    assert_follows(sg.adapt(oracle_model(tensors), T3a(supports=3)), tensors)


def test_lame():
    tensors = oracle("lame")
    model = sg.adapt(oracle_model(tensors), "lame")
    for t in range(3):
        assert_matches(model(tensors[f"x.{t}"]).softmax(1), tensors[f"{t}.probs"])
