"""Long jobs move to ONNX Runtime, and no verdict changes for it."""

import copy
import json
import logging
import os
import pickle
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import timm
import torch
from torch import nn

import shiftguard as sg
from shiftguard.core import Inputs
from shiftguard.models.accelerate import accelerator, graphs, passes, shipping
from shiftguard.models.accelerate.engine import Engine

from helpers import assert_same_verdicts, image_model, images, text_model, texts, tokenizer

PIXELS = images(40, seed=1)[0]
ENGINE = "ONNX Runtime"


@pytest.fixture(autouse=True)
def whatever_the_speed(monkeypatch):
    monkeypatch.setattr(accelerator, "_SLOWER", float("inf"))


def both(model, data, **options):
    return (sg.Guard(model, accelerate=x, **options).fit(data) for x in (True, False))


def job_of(model):
    tapped = sg.Guard(model, detector=None).model
    tapped.trace(Inputs((PIXELS,)))
    return passes.Pass(tapped.run(Inputs((PIXELS,))), ())


@pytest.mark.parametrize(
    ("kind", "options"),
    [("cnn", {}), ("vit", {"head": "probe"}), ("vit", {"detector": "patchcore"})],
)
def test_the_engine_answers_as_the_plain_module(kind, options, converting_here):
    fast, plain = both(image_model(kind), images(200), **options)
    assert fast.runtime == "PyTorch" and fast.warm_up(PIXELS[:4]).drift.rows == 0
    for rows in (*PIXELS[:4].split(1), PIXELS[4:]):
        assert_same_verdicts(fast(rows), plain(rows), tolerance=2e-3)
    assert (fast.runtime, plain.warm_up(PIXELS).runtime) == (ENGINE, "PyTorch")


def test_texts_of_any_length_take_one_graph(converting_here):
    fast, plain = both(text_model(), texts(200)[0], preprocess=tokenizer())
    rows = texts(30, seed=1)[0]
    rows += [" ".join(rows), rows[0].split()[0]]
    fast.warm_up(rows[:3])
    for some in (rows, rows, rows, rows[-1:], rows[-2:-1]):
        assert_same_verdicts(fast(some), plain(some), tolerance=2e-3)
    assert fast.runtime == ENGINE and len(converting_here) == 1


def test_every_pooling_of_a_sentence_encoder_takes_a_graph(converting_here, tmp_path):
    text_model("encoder").save_pretrained(tmp_path), tokenizer().save_pretrained(tmp_path)
    steps = [{"type": f"models.{x}", "path": x} for x in ("Transformer", "Pooling", "Normalize")]
    modes = ("cls_token", "lasttoken", "max_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens")
    (tmp_path / "modules.json").write_text(json.dumps(steps))
    (tmp_path / "Pooling").mkdir()
    config = {f"pooling_mode_{mode}": True for mode in modes}
    (tmp_path / "Pooling/config.json").write_text(json.dumps(config))
    fast, plain = both(tmp_path, texts(200)[0], detector="knn")
    rows = texts(30, seed=1)[0]
    fast.warm_up(rows[:3])
    for some in (rows, rows, rows, rows[:1], rows[1:2], rows[2:3]):
        assert_same_verdicts(fast(some), plain(some), tolerance=2e-3)
    assert fast.runtime == ENGINE and fast.model.width == 16 * len(modes)


def test_a_long_job_moves_by_itself_and_the_next_takes_the_cached_graph(monkeypatch):
    """The graph holds no weight, so it serves another checkpoint of the architecture."""
    monkeypatch.setattr(accelerator, "LOAD_AFTER", 0.01)
    for build_after in (0.02, float("inf")):
        monkeypatch.setattr(accelerator, "BUILD_AFTER", build_after)
        model = timm.create_model("test_resnet", num_classes=5).eval()
        guard, deadline = sg.Guard(model, detector=None), time.monotonic() + 300
        while guard.runtime != ENGINE and time.monotonic() < deadline:
            guard(PIXELS)
            time.sleep(0.2)
        with ThreadPoolExecutor(3) as pool:
            for verdict in pool.map(guard, [PIXELS] * 6):
                torch.testing.assert_close(verdict.logits, model(PIXELS), atol=1e-4, rtol=1e-4)
        assert guard.runtime == ENGINE
        saved = b"".join(x.read_bytes() for x in graphs.cache_folder().iterdir())
        assert model.fc.weight[0, :4].detach().numpy().tobytes() not in saved


def test_a_model_of_the_users_own_is_converted_and_never_cached():
    class Own(nn.Sequential):
        def forward(self, x):
            return super().forward(x.clamp(-limit, limit))

    limit, before = 1.5, set(graphs.cache_folder().iterdir())
    model = Own(*image_model()).eval()
    guard = sg.Guard(model, detector=None).warm_up(PIXELS)
    torch.testing.assert_close(guard(PIXELS).logits, model(PIXELS), atol=1e-4, rtol=1e-4)
    assert guard.runtime == ENGINE and set(graphs.cache_folder().iterdir()) == before


def test_the_cache_tells_models_apart_by_all_but_their_weights():
    def place(slope=0.1, width=8):
        layers = nn.Conv2d(3, width, 16), nn.LeakyReLU(slope), nn.Flatten(), nn.Linear(width, 3)
        return graphs._place(job_of(nn.Sequential(*layers)))

    assert place() == place() is not None
    assert len({place(), place(slope=0.2), place(width=9)}) == 3


def test_a_model_that_branches_on_its_data_stays_in_pytorch(converting_here, caplog):
    class Branching(nn.Sequential):
        def forward(self, x):
            return super().forward(x / 255 if x.max() > 100 else x)

    model = Branching(*image_model()).eval()
    with caplog.at_level(logging.INFO, "shiftguard"):
        guard = sg.Guard(model, detector=None).warm_up(PIXELS)
    assert guard.runtime == "PyTorch" and "stays in PyTorch" in caplog.text
    torch.testing.assert_close(guard(255 * PIXELS).logits, model(255 * PIXELS), atol=1e-4, rtol=0)


class BySize(nn.Linear):
    def __init__(self, doubles):
        super().__init__(8, 3)
        self.doubles = doubles

    def forward(self, x):
        return super().forward(2 * x if self.doubles(x) else x)


@pytest.mark.parametrize(
    "doubles",
    [
        lambda x: x.shape[0] == 7,
        lambda x: x.shape[0] > 20,
        lambda x: x.size(0) % 5 == 0,
        lambda x: len(x) > 20,
    ],
)
def test_a_model_that_branches_on_a_size_keeps_its_answers(doubles, converting_here):
    model, rows = BySize(doubles).eval(), torch.randn(30, 8)
    guard = sg.Guard(model, detector=None).warm_up(rows[:4])
    assert guard.runtime == ENGINE
    for size in range(2, 30):
        torch.testing.assert_close(guard(rows[:size]).logits, model(rows[:size]))


def test_nor_is_it_exported_with_one_branch(tmp_path):
    guard = sg.Guard(BySize(lambda x: x.shape[0] > 100), detector="msp").fit(torch.randn(100, 8))
    with pytest.raises(sg.ShiftguardError, match="for a batch of 101"):
        guard.export(tmp_path / "guard.onnx")


def test_a_damaged_graph_is_not_taken_from_the_cache():
    job = job_of(nn.Sequential(nn.Flatten(), nn.Linear(768, 11)))
    path, whole = graphs._writable(graphs._place(job)), shipping.sealed(b"a graph")
    for content, graph in [(whole, b"a graph"), (whole[:-1], None), (b"", None)]:
        path.write_bytes(content)
        assert graphs.cached(job) == graph


def test_the_runtime_keeps_no_telemetry(tmp_path):
    code = "import shiftguard.models.accelerate.engine, onnxruntime"
    settings = {"PYTHONPATH": os.pathsep.join(sys.path), "HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", code], env=settings, check=True)
    assert not list(tmp_path.rglob(".onnxruntime"))


def test_a_users_hook_goes_on_being_called(converting_here):
    model, calls = image_model(), []
    model[0].register_forward_hook(lambda *_: calls.append(1))
    guard = sg.Guard(model, detector=None).warm_up(PIXELS)
    calls.clear()
    guard(PIXELS)
    assert calls and guard.runtime == "PyTorch"


def test_an_engine_that_errs_on_one_size_is_dropped_before_it_answers(converting_here, monkeypatch):
    run = Engine.__call__
    wrong = lambda *x: {k: y + (len(y) == 1) for k, y in run(*x).items()}  # noqa: E731
    monkeypatch.setattr(Engine, "__call__", wrong)
    model = image_model()
    guard = sg.Guard(model, detector=None).warm_up(PIXELS)
    assert guard.runtime == ENGINE
    for row in PIXELS[:4].split(1):
        torch.testing.assert_close(guard(row).logits, model(row), atol=1e-4, rtol=1e-4)
    assert guard.runtime == "PyTorch"


def test_a_frozen_correction_runs_in_the_engine_with_its_own_weights(converting_here):
    fast, plain = both(image_model(), images(400), adapter="covariance")
    hazy = 0.25 * images(100, seed=2)[0] + 1.5
    for _ in range(5):
        with accelerator.hurry():
            assert_same_verdicts(fast(hazy), plain(hazy), tolerance=0.05)
    assert fast.adapter.network.fork.accelerator.is_on


def test_a_guard_with_an_engine_can_be_copied_and_saved(converting_here, tmp_path):
    model = image_model()
    guard = sg.Guard(model).fit(images(200)).warm_up(PIXELS)
    guard.save(tmp_path)
    others = [copy.deepcopy(guard), pickle.loads(pickle.dumps(guard)), sg.load(tmp_path, model)]
    expected = guard(PIXELS)
    for other in others:
        assert_same_verdicts(other(PIXELS), expected, tolerance=2e-3)


def test_without_acceleration_it_is_the_plain_module_also_after_loading(tmp_path):
    model = timm.create_model("test_resnet", num_classes=5).eval()
    sg.Guard(model, detector=None, accelerate=False).save(tmp_path)
    assert torch.equal(sg.load(tmp_path, model)(PIXELS).logits, model(PIXELS))


def test_torchs_threads_rest_beside_the_engine_and_are_left_as_found(converting_here, monkeypatch):
    run, seen = Engine.__call__, []

    def watched(*arguments):
        with ThreadPoolExecutor(1) as pool:
            seen.append((torch.get_num_threads(), pool.submit(torch.get_num_threads).result()))
        return run(*arguments)

    guard = sg.Guard(image_model(), detector=None).warm_up(PIXELS)
    monkeypatch.setattr(Engine, "__call__", watched)
    torch.set_num_threads(2)
    try:
        guard(PIXELS)
        next(guard.stream(PIXELS))
        assert seen == [(1, 2)] * 2 and torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)


def test_a_programs_end_waits_for_an_engines_start_and_not_for_a_conversion():
    """A thread that is cut off inside torch aborts Python."""
    program = """
import sys, time, torch, shiftguard as sg
from subprocess import PIPE, Popen
from shiftguard.models.accelerate import accelerator, graphs

def engine(graph, weights):
    end = time.monotonic() + 1
    while time.monotonic() < end:
        torch.ones(300, 300).exp()
    print("started")

endless = [sys.executable, "-c", "import time; time.sleep(600)"]
graphs._converter = lambda *_: Popen(endless, stdout=PIPE, stderr=PIPE)
graphs._place = lambda job: None
graphs.cached = lambda job: job.network.out_features == 3 and b"graph"
accelerator.Engine, accelerator.LOAD_AFTER, accelerator.BUILD_AFTER = engine, 0, 0
sg.Guard(torch.nn.Linear(8, 4), detector=None)(torch.ones(2, 8))
time.sleep(0.5)
sg.Guard(torch.nn.Linear(8, 3), detector=None)(torch.ones(2, 8))
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=55)
    assert (ended.returncode, ended.stdout.strip()) == (0, b"started"), ended.stderr
