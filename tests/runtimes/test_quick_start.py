"""`check` answers from a cached graph as the module would, or else opens the module."""

import io
import os
import subprocess
import sys
import time

import pandas as pd
import pytest
import safetensors.torch
import timm
import torch
from onnxscript import ir

import shiftguard as sg
from shiftguard.core.digests import digest
from shiftguard.guard import quick_start
from shiftguard.guard.quick_start import leave_briefs, load_quickly
from shiftguard.models import record
from shiftguard.models.accelerate import conversion, graphs, shipping
from shiftguard.models.record import ModelRecord

from helpers import (
    as_picture,
    assert_same_verdicts,
    image_folder,
    images,
    text_model,
    texts,
    tokenizer,
)

TEXTS = texts(30, seed=1)[0]
TEXTS += [" ".join(TEXTS), TEXTS[0].split()[0], " "]


@pytest.fixture(autouse=True)
def ordering_here(monkeypatch):
    def ordered(job):
        if not (target := graphs._place(job)).exists():
            blank = shipping.unpacked(io.BytesIO(shipping.packed(job)))
            graph = ir.to_proto(conversion.without_weights(blank)).SerializeToString()
            target.write_bytes(shipping.sealed(graph))
        return target.name

    monkeypatch.setattr(graphs, "ordered", ordered)


@pytest.fixture
def openings(monkeypatch):
    """The saved models that have been loaded through their library."""
    seen, open_model = [], record.open_model
    monkeypatch.setattr(record, "open_model", lambda *x: seen.append(x[0]) or open_model(*x))
    return seen


def text_folder(folder, kind="classifier"):
    text_model(kind).save_pretrained(folder), tokenizer().save_pretrained(folder)
    return folder


def timm_folder(folder):
    model = timm.create_model("test_resnet", num_classes=4)
    model.pretrained_cfg["input_size"] = (3, 32, 32)
    timm.models.save_for_hf(model, folder, safe_serialization=True)
    return folder


def pictures(rows, seed=0):
    return list(map(as_picture, images(rows, seed)[0]))


def briefed(guard, folder):
    guard.save(folder)
    leave_briefs(folder, guard)
    return folder


@pytest.fixture
def text_guard(tmp_path):
    guard = sg.Guard(text_folder(tmp_path / "model")).fit(texts(200)[0])
    return guard, briefed(guard, tmp_path / "guard")


@pytest.mark.parametrize("kind", ["classifier", "prefix", "probe", "tokens", "encoder="])
def test_texts_get_the_modules_verdicts_without_it(kind, tmp_path, openings):
    own = text_folder(
        tmp_path / "model", "encoder" if kind in ("probe", "tokens") else "classifier"
    )
    encoder = text_folder(tmp_path / "second", "encoder") if kind == "encoder=" else None
    detector, prefix = "ap-ood" if kind == "tokens" else "auto", "cat dog " * (kind == "prefix")
    guard = sg.Guard(own, encoder=encoder, detector=detector, prefix=prefix)
    guard.fit(texts(200) if kind == "probe" else texts(200)[0])
    quick = load_quickly(briefed(guard, tmp_path / "guard"), "cpu")
    for rows in (TEXTS, *([x] for x in TEXTS[-3:])):
        assert_same_verdicts(quick(rows), guard(rows), tolerance=2e-3)
    assert not openings


def test_heatmaps_too(tmp_path, openings):
    guard = sg.Guard(timm_folder(tmp_path / "model"), detector="patchcore").fit(pictures(120))
    quick, rows = load_quickly(briefed(guard, tmp_path / "guard"), "cpu"), pictures(5, seed=1)
    torch.testing.assert_close(quick(rows).heatmap, guard(rows).heatmap, atol=0.01, rtol=0.01)
    assert not openings


def test_images_too_and_a_killed_job_resumes_either_way(tmp_path, openings):
    guard = sg.Guard(timm_folder(tmp_path / "model")).fit(pictures(120))
    quick = load_quickly(briefed(guard, tmp_path / "guard"), "cpu")
    for rows in (pictures(9, seed=1), pictures(1, seed=2)):
        assert_same_verdicts(quick(rows), guard(rows), tolerance=2e-3)
    record = ModelRecord.of(quick.model)
    assert not openings
    assert digest(record) == digest(ModelRecord.of(sg.load(tmp_path / "guard").model))

    wider = torch.randn(3, 3, 48, 48)  # which the graph does not take
    assert_same_verdicts(quick(wider), guard(wider), tolerance=2e-3)
    assert len(openings) == 2


def test_a_graph_that_fails_its_trial_never_answers(text_guard, openings):
    guard, folder = text_guard
    quick = load_quickly(folder, "cpu")
    for trial in quick.model.brief.trials:
        trial.answers["features"] *= 1.01
    assert_same_verdicts(quick(TEXTS), guard(TEXTS))
    assert len(openings) == 1


@pytest.mark.parametrize("change", ["weights", "places", "config", "config, in a job", "guard"])
def test_a_changed_file_is_loaded_in_the_usual_way(change, text_guard, tmp_path):
    """Even if it keeps its size and its time, as in a reproducible build."""
    guard, folder = text_guard
    file = tmp_path / "model" / ("config.json" if "config" in change else "model.safetensors")
    before = file.stat()
    assert load_quickly(folder, "cpu")
    if "config" in change:
        file.write_text(file.read_text().replace('"gelu"', '"relu"'))
    elif change == "guard":
        guard.calibrate(false_alarms=0.2).save(folder)
    else:
        weights = safetensors.torch.load(file.read_bytes())
        one, other = (f"bert.encoder.layer.{at}.output.dense.weight" for at in (0, 1))
        weights[one], weights[other] = weights[other], weights[one] + (change == "weights")
        safetensors.torch.save_file(weights, file, {"format": "pt"})
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    if "in a job" in change:
        leave_briefs(folder, guard)
    assert load_quickly(folder, "cpu") is None


def test_a_damaged_brief_is_made_again(text_guard):
    guard, folder = text_guard
    (quick_start._place(folder) / "guard.json").write_text("[]")
    assert load_quickly(folder, "cpu") is None
    leave_briefs(folder, guard)
    assert load_quickly(folder, "cpu")


def test_what_needs_the_module_gets_no_brief(tmp_path):
    model, rows = text_folder(tmp_path / "model"), texts(200)[0]
    options = {"accelerate": False}, {"adapter": "neo"}, {"precision": "bfloat16"}
    for at, each in enumerate(options):
        folder = briefed(sg.Guard(model, **each).fit(rows), tmp_path / str(at))
        assert load_quickly(folder, "cpu") is None


@pytest.mark.skipif(sys.platform != "linux", reason="the cache is moved by XDG_CACHE_HOME")
def test_after_fit_the_command_imports_no_library_of_models(tmp_path):
    model, photos = timm_folder(tmp_path / "model"), image_folder(tmp_path / "photos", 100)
    settings = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}

    def imports(*line):
        command = [sys.executable, "-X", "importtime", "-m", "shiftguard", *line]
        done = subprocess.run(command, cwd=tmp_path, env=settings, capture_output=True, check=True)
        return {x.split()[-1] for x in done.stderr.decode().splitlines() if "|" in x}

    assert "timm" in imports("fit", model, photos, "-o", "guard", "--no-labels")
    deadline = time.monotonic() + 300
    while any(tmp_path.rglob("*.begun")) and time.monotonic() < deadline:
        time.sleep(0.2)
    found = imports("check", "guard", photos, "-o", "verdicts.csv", "--report", "report.html")
    assert "onnxruntime" in found and not found & {"timm", "torchvision", "transformers"}
    scores = torch.tensor(pd.read_csv(tmp_path / "verdicts.csv").score).float()
    torch.testing.assert_close(scores, sg.load(tmp_path / "guard")(photos).score, atol=0.01, rtol=0)
