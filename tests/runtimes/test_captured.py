"""The captured step. Without a GPU, a stand-in replays it into the same tensors."""

import copy
import logging

import gpu
import pytest
import torch
from torch import nn

import shiftguard as sg
from shiftguard.core.transfers import in_one_copy
from shiftguard.guard import captured
from shiftguard.models.accelerate import accelerator, cuda_graph

from helpers import assert_same_verdicts, image_model, images

PIXELS = images(300, seed=1)[0]
GRAPH = "CUDA graph"


def stand_in(run):
    outputs = run()

    def replay():
        for name, values in run().items():
            outputs[name].copy_(values)

    return replay, outputs


@pytest.fixture(params=["cpu", "cuda"])
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(captured, "DEVICES", ("cpu",))
        monkeypatch.setattr(cuda_graph, "captured", stand_in)
        monkeypatch.setattr(accelerator.Accelerator, "__call__", lambda *given: given[-1]())
    elif not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


@pytest.mark.parametrize(("kind", "head"), [("cnn", None), ("vit", None), ("cnn", "probe")])
def test_the_default_step_is_captured_and_answers_as_the_eager_one(device, kind, head):
    fast = sg.Guard(image_model(kind), head=head, device=device).fit(images(200))
    plain = copy.deepcopy(fast)
    plain.model.accelerate = False
    rows = PIXELS.clone()
    rows[250] = torch.nan
    batches = [*rows[:5].split(1), *rows[5:35].split(5), rows[35:42], rows, 0.2 * rows]
    for found, some in [(fast(some), some) for some in batches]:
        assert_same_verdicts(found, plain(some), tolerance=2e-2 if device == "cuda" else 1e-3)
    assert (fast.runtime, plain.runtime) == (GRAPH, "PyTorch")
    assert fast.drift.rows == plain.drift.rows and fast.drift.alarm


def test_a_new_threshold_gets_a_new_graph(device):
    guard = sg.Guard(image_model(), device=device).fit(images(400))
    assert guard(PIXELS).unknown.float().mean() < 0.1 and guard.runtime == GRAPH
    assert guard.calibrate(false_alarms=0.5)(PIXELS).unknown.float().mean() > 0.3


def test_a_model_that_waits_for_the_device_is_not_captured(device, caplog):
    class Branching(nn.Sequential):
        def forward(self, x):
            return super().forward(x / 255 if x.max() > 100 else x)

    guard = sg.Guard(Branching(*image_model()), device=device).fit(images(200))
    with caplog.at_level(logging.INFO, "shiftguard"):
        guard(PIXELS)
    assert guard.runtime == "PyTorch" and "__bool__" in caplog.text


def test_a_graph_that_gives_other_answers_is_not_used(device, monkeypatch):
    monkeypatch.setattr(cuda_graph, "captured", lambda run: (lambda: None, run()))
    guard = sg.Guard(image_model(), device=device).fit(images(200))
    assert torch.equal(guard(PIXELS).label, image_model()(PIXELS).argmax(1))
    assert guard.runtime == "PyTorch"


def test_padding_does_not_reach_a_model_whose_rows_see_each_other(device):
    class Centring(nn.Sequential):
        def forward(self, x):
            return super().forward(x - x.mean(0))

    model = Centring(*image_model()).eval()
    guard = sg.Guard(model, detector=None, device=device).warm_up(PIXELS[:8])
    for rows in (PIXELS[8:16], PIXELS[:5], PIXELS[20:25]):
        torch.testing.assert_close(guard(rows).logits, model(rows), atol=2e-2, rtol=0)
    assert guard.runtime == GRAPH


@pytest.mark.parametrize("shape", [(7, 2), (1, 1), (1, 0)])
def test_columns_of_any_type_travel_in_one_copy(shape):
    kinds = (torch.bool, torch.float64, torch.half, torch.int64, torch.float32)
    columns = {str(x): (5 * torch.rand(7, 3)).to(x)[: shape[0], : shape[1]] for x in kinds}
    columns["strided"] = torch.rand(shape[0], 3)[:, 0]
    torch.testing.assert_close(in_one_copy(columns), columns, atol=0, rtol=0)


@pytest.mark.filterwarnings("ignore")
def test_the_gpu_benchmark_runs(device):
    lines = gpu.table(device, 96, ["test_resnet"], repeats=1, n_layers=1, dim=24, hidden_dim=24)
    assert len(lines) == 4 and all(float(line[-1]) > 0 for line in lines)
    assert GRAPH in lines[2][0]
