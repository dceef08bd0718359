import copy
from functools import cache

import onnxruntime
import pytest
import torch
from torch import nn

import shiftguard as sg

from helpers import assert_same_verdicts, image_model, images, text_model, texts, tokenizer

pytestmark = pytest.mark.usefixtures("converting_here")
PIXELS, TRUTH = images(600, seed=1)


@cache
def fitted(kind):
    return sg.Guard(image_model(kind), precision="int8").fit(images(300))


@pytest.fixture(params=["cnn", "vit"])
def kind(request):
    return request.param


def test_it_keeps_the_accuracy_and_the_promise_and_reports_the_agreement(kind):
    guard, exact = copy.deepcopy(fitted(kind)), image_model(kind)(PIXELS)
    verdict = guard(PIXELS)
    assert 1e-4 < (verdict.logits - exact).norm() / exact.norm() < 0.05
    assert (verdict.label == TRUTH).sum() >= (exact.argmax(1) == TRUTH).sum() - 6
    assert verdict.unknown.float().mean() < 0.07 and not guard.drift.alarm
    noise, full = 3 * torch.randn(200, 3, 16, 16), sg.Guard(image_model(kind)).fit(images(300))
    assert guard(noise).unknown.sum() >= full(noise).unknown.sum() - 10 > 100
    assert guard.agreement.labels > 0.98 and "128 rows" in str(guard.agreement)
    assert guard.runtime == "ONNX Runtime"


def test_a_row_does_not_depend_on_its_batch(kind):
    guard = copy.deepcopy(fitted(kind))
    together = guard(torch.cat([PIXELS[:3], 50 * PIXELS[:1]])).logits[:3]
    torch.testing.assert_close(together, torch.cat([guard(x).logits for x in PIXELS[:3].split(1)]))


def test_it_is_saved_and_exported_as_it_was_quantised(kind, tmp_path):
    guard = copy.deepcopy(fitted(kind))
    guard.save(tmp_path / "guard")
    loaded, verdict = sg.load(tmp_path / "guard", image_model(kind)), guard(PIXELS[:20])
    assert_same_verdicts(loaded(PIXELS[:20]), verdict, tolerance=0)
    loaded.export(tmp_path / "guard.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "guard.onnx")
    logits, score = session.run(["logits", "score"], {"input": PIXELS[:20].numpy()})
    torch.testing.assert_close(torch.tensor(logits), verdict.logits, atol=1e-3, rtol=0)
    torch.testing.assert_close(torch.tensor(score), verdict.score, atol=1e-2, rtol=1e-2)


def test_a_row_beyond_the_ranges_is_not_clipped_into_a_normal_one(tmp_path):
    guard, rows = copy.deepcopy(fitted("cnn")), PIXELS[:20].clone()
    rows[::2, :, 3, 3] = 1000
    guard.save(tmp_path / "guard")
    verdict = sg.load(tmp_path / "guard", image_model())(rows)
    torch.testing.assert_close(verdict.logits[::2], image_model()(rows[::2]), atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(verdict.logits[1::2], guard(rows[1::2]).logits)
    guard.export(tmp_path / "guard.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "guard.onnx")
    unknown = session.run(["unknown"], {"input": rows.numpy()})[0]
    assert verdict.unknown[::2].all() and unknown.tolist() == verdict.unknown.tolist()


def test_texts_from_an_iterator_with_a_probe(tmp_path):
    rows, labels = texts(300)
    guard = sg.Guard(text_model("encoder"), preprocess=tokenizer(), precision="int8")
    guard.fit(iter([{"text": x, "label": int(y)} for x, y in zip(rows, labels, strict=True)]))
    others, truth = texts(100, seed=1)
    exact = sg.Guard(text_model("encoder"), preprocess=tokenizer()).fit((rows, labels))(others)
    assert (guard(others).label == exact.label).float().mean() > 0.95
    assert guard.agreement.labels is None and 0 < guard.agreement.error < 0.1
    assert (exact.label == torch.as_tensor(truth)).float().mean() > 0.5
    guard.export(tmp_path / "guard.onnx")
    assert b"MatMulIntegerToFloat" in (tmp_path / "guard.onnx").read_bytes()


def test_a_model_that_int8_ruins_is_refused():
    """One channel is so large that the others round to nothing, and the next layer ignores it."""
    first, second = nn.Conv2d(3, 4, 1), nn.Conv2d(4, 3, 1)
    first.weight.data, first.bias.data = torch.eye(4, 3)[..., None, None], torch.eye(4)[3] * 1e4
    second.weight.data, second.bias.data = torch.eye(3, 4)[..., None, None], torch.zeros(3)
    guard = sg.Guard(nn.Sequential(first, second, *image_model()), precision="int8")
    with pytest.raises(sg.ShiftguardError, match="too much: on 128 rows"):
        guard.fit(images(300))
    assert guard.agreement is None


@pytest.mark.parametrize(
    "options", [{"detector": "odin"}, {"adapter": "tent"}, {"adapter": "auto"}]
)
def test_what_needs_the_module_itself_is_refused(options):
    with pytest.raises(sg.UnsoundError, match="int8"):
        sg.Guard(image_model(), precision="int8", **options).fit(images(300))


def test_it_never_answers_in_float32():
    with pytest.raises(sg.ShiftguardError, match="not fitted"):
        sg.Guard(image_model(), precision="int8", detector=None)(PIXELS[:2])
    with pytest.raises(sg.ShiftguardError, match="shape"):
        fitted("cnn")(images(2, size=24)[0])
    with pytest.raises(sg.ShiftguardError, match="accelerate"):
        sg.Guard(image_model(), precision="int8", accelerate=False)
    with pytest.raises(sg.ShiftguardError, match="no convolution"):
        sg.Guard(nn.Linear(8, 3), precision="int8").fit(torch.randn(300, 8))
