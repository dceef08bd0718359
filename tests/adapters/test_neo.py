import pytest
import torch
from torch import nn

import shiftguard as sg
from shiftguard.adapters import Neo, NeoContinual

from helpers import blobs, oracle, oracle_model

ORACLE = oracle("neo")
BATCHES = [ORACLE[f"x.{t}"] for t in range(3)]
VARIANTS = pytest.mark.parametrize(("key", "kind"), [("neo", Neo), ("continual", NeoContinual)])


def assert_matches(actual, key):
    torch.testing.assert_close(actual, ORACLE[key], rtol=0, atol=1e-9)


@VARIANTS
def test_the_defaults_match_the_oracle(key, kind):
    model = sg.adapt(oracle_model(ORACLE), kind.name)
    for t, batch in enumerate(BATCHES):
        assert_matches(model(batch), f"{key}.{t}.logits")
        assert_matches(model.adapter.state["shift"], f"{key}.{t}.mean")
    model.adapter.frozen = True
    assert_matches(model(BATCHES[0]), f"{key}.frozen.logits")


@VARIANTS
def test_the_published_rule_matches_the_oracle_on_single_rows(key, kind):
    model = sg.adapt(oracle_model(ORACLE), kind(min_rows=0))
    logits = torch.cat([model(row) for row in torch.cat(BATCHES).split(1)])
    assert_matches(logits, f"{key}.single.logits")


def test_the_first_single_row_gets_the_models_own_answer():
    model = oracle_model(ORACLE)
    torch.testing.assert_close(sg.adapt(model, "neo")(BATCHES[0][:1]), model(BATCHES[0][:1]))


def test_with_normal_data_only_the_shift_is_removed():
    features, _, head = blobs(4000)
    adapted = sg.adapt(head, "neo", held_out=features[:2000])
    torch.testing.assert_close(
        adapted(features[2000:] + 3), head(features[2000:]), rtol=0, atol=0.5
    )


def test_a_rate_per_row_does_not_depend_on_the_batch_size():
    shifts = []
    for size in (1, 64):
        model = sg.adapt(nn.Linear(3, 2), NeoContinual(per_row=True))
        for batch in torch.ones(128, 3).split(size):
            model(batch)
        shifts.append(model.adapter.state["shift"])
    torch.testing.assert_close(*shifts)
