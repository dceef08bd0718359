"""A guard runs on the weights that it was fitted with, and finds them again."""

import shutil
from collections import OrderedDict

import pytest
import timm
import torch
import transformers as hf
import xxhash
from loading.zoo import MIXED, assert_close, build, saved, signals
from safetensors.torch import load_file, save_file
from torch import nn

import shiftguard as sg
from shiftguard.models.fingerprints import matches_format_1

from helpers import assert_same_verdicts, texts, tokenizer

ROWS = torch.randn(100, 8, generator=torch.Generator().manual_seed(0))


def without(folder, part):
    path = folder / "model.safetensors"
    save_file({k: x for k, x in load_file(path).items() if part not in k}, path, {"format": "pt"})
    return folder


@pytest.mark.parametrize("part", ["classifier", "pooler", "layer.0.output"])
def test_a_classifier_that_lacks_weights_is_refused(part, tmp_path):
    with pytest.raises(sg.ShiftguardError, match=f"lacks .*{part}.* at random"):
        sg.Guard(without(saved(tmp_path, build("bert"), tokenizer()), part))


def test_a_timm_checkpoint_without_its_classifier_is_refused(tmp_path):
    timm.models._hub.save_for_hf(
        timm.create_model("test_resnet"), tmp_path, safe_serialization=True
    )
    with pytest.raises(sg.ShiftguardError, match=r"lacks fc\.bias, fc\.weight"):
        sg.Guard(without(tmp_path, "fc."))


def test_an_encoder_without_its_pooler_saves_and_loads(tmp_path):
    folder = saved(tmp_path / "model", build("roberta", hf.AutoModelForMaskedLM), tokenizer())
    guard = sg.Guard(folder).fit(texts(100)[0])
    guard.save(tmp_path / "guard")
    for model in (None, hf.AutoModel.from_pretrained(folder, add_pooling_layer=False)):
        assert_same_verdicts(sg.load(tmp_path / "guard", model)(MIXED), guard(MIXED))


class Net(nn.Module):
    def __init__(self, order=("first", "second", "head", "spare"), seed=0):
        super().__init__()
        for name in order:
            torch.manual_seed(seed if name == "spare" else len(name))
            setattr(self, name, nn.Linear(8, 3 if name == "head" else 8))

    def forward(self, x):
        return self.head(self.second(self.first(x).relu()))


class Routed(Net):
    def forward(self, x):
        return super().forward(self.spare(x) if x.sum() > 1e6 else x)


def test_order_and_unused_weights_do_not_count(tmp_path):
    guard = sg.Guard(Net()).fit(ROWS)
    guard.save(tmp_path)
    other = Net(("spare", "head", "second", "first"), seed=1)
    assert_same_verdicts(sg.load(tmp_path, other)(ROWS), guard(ROWS))
    other.first, other.second = other.second, other.first
    with pytest.raises(sg.ShiftguardError, match=r"differ .*first\.bias"):
        sg.load(tmp_path, other)


def test_a_weight_that_only_some_inputs_reach_counts(tmp_path):
    sg.Guard(Routed()).fit(ROWS).save(tmp_path)
    with pytest.raises(sg.ShiftguardError, match="spare"):
        sg.load(tmp_path, Routed(seed=1))


def test_names_do_not_count(tmp_path):
    layers = [nn.Linear(8, 8), nn.Linear(8, 3)]
    guard = sg.Guard(nn.Sequential(OrderedDict(old=layers[0], head=layers[1]))).fit(ROWS)
    guard.save(tmp_path)
    renamed = nn.Sequential(OrderedDict(new=layers[0], head=layers[1]))
    assert_same_verdicts(sg.load(tmp_path, renamed)(ROWS), guard(ROWS))
    with pytest.raises(sg.ShiftguardError, match="differ"):
        sg.load(tmp_path, nn.Sequential(OrderedDict(head=layers[1])))


class Int8(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.randint(-9, 9, (8, 8), dtype=torch.int8))

    def forward(self, x):
        return x @ self.weight.float()


def dynamic():
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(8, 8)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layer", [Int8, dynamic])
def test_quantised_weights_count(layer, tmp_path):
    model = nn.Sequential(layer(), nn.Linear(8, 3))
    sg.Guard(model, detector=None).save(tmp_path)
    assert_close(sg.load(tmp_path, model)(ROWS[:1]).logits, model(ROWS[:1]).detach())
    model[0] = layer()
    with pytest.raises(sg.ShiftguardError, match="differ"):
        sg.load(tmp_path, model)


def test_format_1_knows_its_weights_in_another_order():
    def blocks(*order):
        return nn.Sequential(Net(order), nn.LayerNorm(3), Net(order))

    weights = blocks("first", "second", "head").state_dict().values()
    released = xxhash.xxh3_128_hexdigest(b"".join(x.numpy().tobytes() for x in weights))
    model = blocks("second", "head", "first")
    assert matches_format_1(model, released)
    model[2].head.bias.data += 1
    assert not matches_format_1(model, released)


def test_a_guard_moves_with_its_model(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    guard = sg.Guard(saved(old / "models" / "bert", build("bert"), tokenizer())).fit(texts(100)[0])
    guard.save(old / "guards" / "first")
    alone = shutil.copytree(old / "guards" / "first", tmp_path / "a" / "guards" / "first")
    saved(tmp_path / "a" / "models" / "bert", build("bert"))  # other weights, in the same place
    assert_same_verdicts(sg.load(alone)(MIXED), guard(MIXED))
    old.rename(new)
    assert_same_verdicts(sg.load(new / "guards" / "first")(MIXED), guard(MIXED))
    shutil.rmtree(new / "models")
    with pytest.raises(sg.ShiftguardError, match="neither there nor beside"):
        sg.load(new / "guards" / "first")


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
@pytest.mark.parametrize("kind", ["t5", "llama", "modernbert"])
def test_precision_casts_as_the_library_does(kind, precision, tmp_path):
    folder = saved(tmp_path / "model", build(kind))
    guard = sg.Guard(folder, preprocess=tokenizer(), precision=precision, detector=None)
    guard.save(tmp_path / "guard")
    theirs = hf.AutoModelForSequenceClassification.from_pretrained(folder, dtype=precision)

    def types(module):
        return {k: x.dtype for k, x in (*module.named_parameters(), *module.named_buffers())}

    assert types(sg.load(tmp_path / "guard").model.module) == types(theirs)
    assert signals(guard).logits.isfinite().all()


def test_a_model_may_rewrite_a_table_of_its_own():
    """As LongRoPE does its frequencies, in a buffer that is no part of the checkpoint."""

    class Rewriting(nn.Linear):
        def forward(self, x):
            return super().forward(x * self.table.copy_(torch.full((8,), 2.0)))

    model, rows = Rewriting(8, 3), torch.randn(200, 8)
    model.register_buffer("table", torch.ones(8), persistent=False)
    guard = sg.Guard(model).fit(rows)
    logits = guard(rows).logits
    assert (model.table == 1).all()
    torch.testing.assert_close(logits, nn.functional.linear(2 * rows, model.weight, model.bias))
