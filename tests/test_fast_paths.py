import io
import pickle

import pytest
import timm
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F

import shiftguard as sg
from shiftguard.models.quick_products import QuickProducts

from helpers import as_picture, assert_same_verdicts, image_model, images, picture_transform


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("shape", [(3, 256), (67, 256), (5, 41, 256)])
@pytest.mark.parametrize("bias", [False, True])
def test_a_quick_linear_layer_has_the_same_values_and_gradients(shape, bias, monkeypatch):
    monkeypatch.setattr("shiftguard.core.stats.products.IS_QUICKER", True)
    layer = nn.Linear(256, 300, bias).requires_grad_(False)
    values, results = torch.randn(shape, requires_grad=True), []
    with QuickProducts():
        quick = layer(values)
    for output in (quick, F.linear(values, layer.weight, layer.bias)):
        results.append((output.relu_(), *torch.autograd.grad(output.square().sum(), values)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_a_quick_linear_layer_can_still_be_trained():
    layer = nn.Linear(256, 300)
    with QuickProducts():
        layer(torch.randn(64, 256)).sum().backward()
    assert layer.weight.grad.any()


def test_the_precision_is_saved_and_leaves_the_model_alone(tmp_path):
    model, data = image_model(), images(16, seed=1)[0]
    guard = sg.Guard(model, precision="bfloat16").fit(images(200))
    guard.save(tmp_path)
    assert guard.model.dtype == torch.bfloat16 and model[0].weight.dtype == torch.float32
    assert_same_verdicts(guard(data), sg.load(tmp_path, model)(data), tolerance=0)
    torch.testing.assert_close(guard(data).logits, model(data), rtol=0.05, atol=0.1)


def test_fast_decoding_is_saved_and_changes_little(tmp_path):
    def large_jpeg(pixels):
        as_picture(pixels).resize((640, 640), Image.BICUBIC).save(file := io.BytesIO(), "jpeg")
        return file.getvalue()

    model, options = image_model(), {"preprocess": picture_transform(), "detector": None}
    photos = list(map(large_jpeg, images(8)[0]))
    sg.Guard(model, fast_decoding=True, **options).save(tmp_path)
    fast, full = sg.load(tmp_path, model)(photos), sg.Guard(model, **options)(photos)
    assert torch.equal(fast.label, full.label) and 0 < (fast.logits - full.logits).abs().max() < 1


@pytest.mark.parametrize("option", [{"precision": "int4"}, {"fast_decoding": True}])
def test_an_option_that_cannot_apply_is_refused(option):
    with pytest.raises(sg.ShiftguardError, match=next(iter(option))):
        sg.Guard(nn.Linear(4, 2), **option)


@pytest.mark.parametrize("name", ["resnet10t", "mobilenetv3_small_050", "convnext_atto"])
def test_the_twin_answers_as_the_model_at_any_size_and_after_pickling(name):
    model = timm.create_model(name, num_classes=5).eval()
    guard = sg.Guard(model, detector=None)
    for shape in ((3, 3, 64, 64), (1, 3, 96, 80)):
        pixels = torch.randn(shape)
        torch.testing.assert_close(guard(pixels).logits, model(pixels), rtol=1e-3, atol=1e-4)
        guard = pickle.loads(pickle.dumps(guard))
    assert guard.model.twin is not None
