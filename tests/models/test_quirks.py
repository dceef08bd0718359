"""Weights that change, models that are random or unsupported, and failures with their cause."""

import copy
import pickle
import random

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune

import shiftguard as sg
from shiftguard.errors import OutOfMemoryError
from shiftguard.models.weights import _spread_view

from helpers import assert_same_verdicts, blobs, image_model, images
from odd_models import Odd

NORMAL, LABELS = images(200)
NEW = images(9, seed=1)[0]


def fused_step(model):
    F.cross_entropy(model(NEW), LABELS[:9]).backward()
    torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True).step()


CHANGES = {
    "fused optimiser": fused_step,
    "through data": lambda model: model[3].weight.data.mul_(1.001),
    "through numpy": lambda model: model[-1].bias.detach().numpy().fill(0),
    "running statistics": lambda model: model.train()(NEW),
    "one filter": lambda model: model[3].weight.data[5].zero_(),
    "one feature": lambda model: model[-1].weight.data[:, 7].zero_(),
}
REPLACEMENTS = {
    "data": lambda model: setattr(model[3].weight, "data", -model[3].weight.data),
    "layer": lambda model: model.__setitem__(-1, nn.Linear(24, 4)),
    "pruned": lambda model: prune.l1_unstructured(model[-1], "weight", 0.5),
    "half": lambda model: model.half(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_the_weights_is_seen_at_the_next_call(change):
    model = image_model().to(memory_format=torch.channels_last)
    guard, adapted = sg.Guard(model).fit(NORMAL), sg.adapt(model, "neo")
    CHANGES[change](model)
    for call in (guard, adapted, copy.copy(guard), pickle.loads(pickle.dumps(guard))):
        with pytest.raises(sg.ShiftguardError, match="weights changed"):
            call(NEW)


@pytest.mark.parametrize("change", REPLACEMENTS)
def test_weights_that_are_put_in_the_place_of_others_are_seen(change, tmp_path):
    model = image_model()
    guard = sg.Guard(model).fit(NORMAL)
    guard.save(tmp_path)
    calls = guard, guard.fit, sg.load(tmp_path, model), sg.adapt(model, "neo")
    REPLACEMENTS[change](model)
    for call in calls:
        with pytest.raises(sg.ShiftguardError, match="weights changed"):
            call(NORMAL)


def test_a_model_may_be_moved_or_dropped():
    model = image_model()
    guard = sg.Guard(model).fit(NORMAL)
    before = guard(NEW)
    model.double().float().to(memory_format=torch.channels_last)
    assert_same_verdicts(guard(NEW), before, tolerance=0)
    del model
    assert_same_verdicts(guard(NEW), before, tolerance=0)


@pytest.mark.parametrize("shape", [(7, 300), (300, 7), (96, 96), (1, 30, 210), (64, 15, 3, 3)])
def test_the_sample_meets_every_row_and_column(shape):
    weight = torch.zeros(shape)
    _spread_view(weight).fill_(1)
    matrix = weight.squeeze().flatten(1)
    assert matrix.any(0).all() and matrix.any(1).all() and matrix.mean() < 0.2


@pytest.mark.parametrize("detector", ["auto", "odin"])
def test_a_model_may_normalise_its_input_in_place(detector):
    model, normal, new = Odd(lambda m, x: m.z(x.sub_(0.5))), NORMAL.clone(), NEW.clone()
    verdict = sg.Guard(model, detector=detector).fit(normal)(new)
    assert torch.equal(normal, NORMAL) and torch.equal(new, NEW)
    torch.testing.assert_close(verdict.logits, model(new).detach())


def test_the_trial_passes_stay_in_the_range_of_the_pixels():
    def check(_, args):
        assert args[0].min() >= 0 and args[0].max() <= 1

    model = image_model()
    model.register_forward_pre_hook(check)
    guard = sg.Guard(model).fit(NORMAL.sigmoid())
    assert guard.model.twin is not None and guard.model.head is not None


@pytest.mark.parametrize("loaded", [False, True])
def test_a_change_of_one_weight_is_seen_before_anything_is_written(loaded, tmp_path):
    model = image_model()
    guard = sg.Guard(model).fit(NORMAL)
    if loaded:
        guard.save(tmp_path / "first")
        guard = sg.load(tmp_path / "first", model)
    model[3].weight.data.view(-1)[1] += 1e-3
    for write in (guard.save, guard.export):
        with pytest.raises(sg.ShiftguardError, match="weights changed"):
            write(tmp_path / "second")
    assert not (tmp_path / "second").exists()


def test_a_refit_with_a_probe_never_runs_a_stale_twin():
    model = timm.create_model("test_resnet").eval()
    guard = sg.Guard(model, head="probe").fit((NORMAL, LABELS))
    assert guard.model.twin is not None
    with torch.no_grad():
        model.conv1[0].weight.neg_()
    with pytest.raises(sg.ShiftguardError, match="weights changed"):
        guard.fit((NORMAL, LABELS))


class Squeezing(nn.Module):
    def __init__(self, softmax):
        super().__init__()
        self.body = timm.create_model("test_resnet", num_classes=0, global_pool="")
        self.head, self.softmax = nn.Linear(self.body.num_features, 3), softmax

    def forward(self, x):
        logits = self.head(F.adaptive_avg_pool2d(self.body(x), 1).squeeze())
        return logits.log_softmax(1) if self.softmax else logits


@pytest.mark.parametrize("softmax", [False, True])
def test_the_twin_of_a_model_that_squeezes_takes_any_batch(softmax):
    model = Squeezing(softmax).eval()
    guard, expected = sg.Guard(model, detector=None), model(NEW).detach().softmax(1)
    for rows in (1, 2, 9):
        torch.testing.assert_close(guard(NEW[:rows]).logits.softmax(1), expected[:rows])
    assert guard.model.twin is not None


def generator_states():
    return torch.get_rng_state().tolist(), np.random.get_state()[2], random.getstate()


@pytest.mark.parametrize(
    "finish",
    [
        lambda m, x: m.head(F.dropout(m.body(x), 0.2)),
        lambda m, x: m.body(x) + 0.1 * torch.randn(len(x), 24),
        lambda m, x: m.z(x.flip(3) if random.random() < 0.5 else x),
        lambda m, x: m.z(x + np.random.rand()),
    ],
)
def test_a_random_model_is_refused_and_the_generators_stay(finish):
    random.seed(0)
    model = Odd(finish)
    before = generator_states()
    with pytest.raises(sg.ShiftguardError, match="random in eval mode"):
        sg.Guard(model).fit(NORMAL)
    assert generator_states() == before


def test_a_masked_autoencoder_sees_every_patch(tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.ViTMAEModel(
        transformers.ViTMAEConfig(**sizes, image_size=16, patch_size=4)
    )
    before = generator_states()
    guard = sg.Guard(model).fit(NORMAL)
    guard.save(tmp_path)
    assert_same_verdicts(guard(NEW), sg.load(tmp_path, model)(NEW), tolerance=0)
    assert generator_states() == before and model.config.mask_ratio == 0.75
    features = guard.model(guard.model.modality.prepare(NEW)[0]).features
    model.eval().config.mask_ratio = 0.0
    expected = guard.model.pooling(model(NEW), None)
    torch.testing.assert_close(features, expected, rtol=1e-4, atol=1e-4)


def greedy(most_rows, error):
    def finish(m, x):
        if len(x) > most_rows:
            error()
        return m.z(x)

    return Odd(finish)


def cuda_error():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


@pytest.mark.parametrize("error", [cuda_error, lambda: torch.empty(2**60), lambda: bytes(2**60)])
def test_a_batch_without_room_is_halved_and_then_named(error):
    verdict = sg.Guard(greedy(3, error), detector=None)(NEW)
    torch.testing.assert_close(verdict.logits, image_model()(NEW).detach())
    with pytest.raises(OutOfMemoryError, match="ran out of memory on cpu") as caught:
        sg.Guard(greedy(0, error)).fit(NORMAL)
    assert "Check the data" not in str(caught.value)


@pytest.mark.parametrize("model", [nn.Linear(12, 5), nn.Identity(), nn.ReLU()])
def test_vectors_of_the_wrong_width_are_named(model, tmp_path):
    features = blobs(200)[0]
    guard = sg.Guard(model).fit(features)
    guard.save(tmp_path)
    for one in (guard, sg.load(tmp_path, model)):
        with pytest.raises(sg.ShiftguardError, match=r"width 7, .* 12\."):
            one(features[:3, :7])
        assert len(one(features[:3])) == 3


def test_a_refit_may_take_another_width():
    guard = sg.Guard(nn.Identity()).fit(blobs(200)[0]).fit(blobs(200, width=7)[0])
    assert len(guard(torch.ones(2, 7))) == 2


class Pairs(nn.Module):
    def forward(self, left, right):
        return left + right


def detector():
    backbone = nn.Conv2d(3, 4, 8, 8)
    backbone.out_channels = 4
    anchors = torchvision.models.detection.rpn.AnchorGenerator(((8,),), ((1.0,),))
    sizes = {"min_size": 16, "max_size": 16, "anchor_generator": anchors}
    return torchvision.models.detection.RetinaNet(backbone, 3, **sizes)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (detector, "object detector"),
        (lambda: nn.Conv2d(3, 4, 1), "feature map or a segmentation"),
        (lambda: Odd(lambda m, x: m.maps(x).flatten(2)), "tokens of a sequence"),
        (lambda: Odd(lambda m, x: m.z(x).argmax(1)), "whole numbers"),
        (lambda: Odd(lambda m, x: None), "returns a NoneType"),
        (lambda: Odd(lambda m, x: torch.from_numpy(m.z(x).numpy())), "outside PyTorch"),
        (Pairs, r"forward\(left, right\) does not take"),
        (lambda: nn.ModuleList([nn.Linear(3, 3)]), "cannot be called"),
    ],
)
def test_an_unsupported_module_is_refused_with_the_cause(model, cause):
    with pytest.raises(sg.ShiftguardError, match=cause):
        sg.Guard(model()).fit(NORMAL)


def test_the_title_is_the_users_own_class(monkeypatch):
    monkeypatch.setattr("shiftguard.core.stats.products.IS_QUICKER", True)
    assert repr(sg.Guard(nn.Linear(4, 2))).startswith("Guard(Linear,")
