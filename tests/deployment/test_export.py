"""Exported graphs against the guard, on data that the export has not seen."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tokenizers
import torch
from loading.zoo import build
from torch import nn
from torchvision import transforms

import shiftguard as sg
from shiftguard.detectors import Fold, GradPCA

from helpers import (
    Setting,
    as_picture,
    blobs,
    image_model,
    images,
    picture_transform,
    texts,
    tokenizer,
)

WORDS = " ".join(texts(9)[0]).split()
AROUND_THE_WINDOW = [" ".join(WORDS[:count]) for count in (1, 13, 14, 15, 16, 28, 29, 30, 50)]
MANUAL = (Path(__file__).parents[2] / "docs" / "deployment.md").read_text(encoding="utf-8")
EXAMPLES = re.findall("```py\n(.*?)```", MANUAL, re.S)


class Exported:
    def __init__(self, guard, folder):
        self.path = folder / "guard.onnx"
        guard.export(self.path)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(self.path, options)
        saved = self.session.get_modelmeta().custom_metadata_map
        self.metadata = {name: json.loads(value) for name, value in saved.items()}

    def __call__(self, data, **feed):
        if isinstance(data, list):
            tokenizer = tokenizers.Tokenizer.from_str(json.dumps(self.metadata["tokenizer"]))
            rows = tokenizer.encode_batch(data)
            fields = {"input_ids": "ids", "token_type_ids": "type_ids"}
            for name in {x.name for x in self.session.get_inputs()} - set(feed):
                feed[name] = np.array([getattr(row, fields.get(name, name)) for row in rows])
        else:
            feed["input"] = np.asarray(data)
        names = [output.name for output in self.session.get_outputs()]
        return dict(zip(names, self.session.run(None, feed), strict=True))


def assert_agree(found, verdict):
    for name in ("logits", "score"):
        if (expected := getattr(verdict, name)) is not None:
            scale = float(expected.nan_to_num(0, 0, 0).abs().max())
            np.testing.assert_allclose(found[name], expected, rtol=2e-3, atol=1e-3 * scale)
    if verdict.score is not None:
        # Rounding may move one score past a calibration score.
        assert (np.abs(found["p_value"] - verdict.p_value.numpy()) > 1e-9).sum() <= 1
        assert (found["unknown"] != verdict.unknown.numpy()).sum() <= 1


def accepting(detector):
    """A fitted guard, on the cheapest model that the detector accepts, and new data for it."""
    features, labels, head = blobs(400)
    if not getattr(detector, "extra_passes", False):
        try:
            guard = sg.Guard(head, detector=detector).fit((features[:300], labels[:300]))
            return guard, torch.cat([features[300:], 3 * features[300:320].flip(1)])
        except sg.ShiftguardError:
            pass
    for setting in map(Setting, ("cnn", "classifier", "seq2seq")):
        try:
            guard = sg.Guard(setting.model(), detector=detector, **setting.options())
            return guard.fit(setting.data(100)), (
                AROUND_THE_WINDOW if setting.is_text else setting.data(8)
            )
        except sg.UnsoundError:
            continue
    raise AssertionError(f"{detector} accepts no model")


VARIANTS = [Fold(variant="react"), Fold(variant="ash"), GradPCA(aggregation="sum")]
NOT_ONE_PASS = {"odin", "adascale", "gaia", "perplexity", "entropy"}


@pytest.mark.parametrize("detector", [*sg.detectors.names(), *VARIANTS], ids=str)
def test_a_detector_exports_or_is_refused_by_name(detector, tmp_path):
    guard, data = accepting(sg.detectors.registry.create(detector))
    if detector in NOT_ONE_PASS:
        with pytest.raises(sg.UnsoundError, match=detector):
            guard.export(tmp_path / "guard.onnx")
        assert not any(tmp_path.iterdir())
    else:
        assert_agree(Exported(guard, tmp_path)(data), guard(data))


@pytest.mark.parametrize("kind", ["causal-classifier", "seq2seq"])
def test_a_loaded_guard_exports(kind, tmp_path):
    setting = Setting(kind)
    guard = sg.Guard(setting.model(), **setting.options()).fit(setting.data(100))
    guard.save(tmp_path / "guard")
    exported = Exported(sg.load(tmp_path / "guard", setting.model()), tmp_path)
    for rows in (1, 9):
        data = setting.data(rows, seed=rows)
        assert_agree(exported(data), guard(data))
    assert_agree(exported(AROUND_THE_WINDOW), guard(AROUND_THE_WINDOW))


def test_the_manuals_example_needs_no_torch_and_a_bad_row_is_flagged(tmp_path):
    steps = [transforms.Resize(19), transforms.CenterCrop(16), *picture_transform().transforms[1:]]
    pictures = list(map(as_picture, images(200, size=24)[0]))
    guard = sg.Guard(image_model(), preprocess=transforms.Compose(steps)).fit(pictures)
    exported = Exported(guard, tmp_path)
    pictures[0].resize((37, 24)).save(photo := tmp_path / "photo.jpg")
    example = EXAMPLES[0]
    script = f"import sys; sys.modules['torch'] = None\n{example}print(score[0])"
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    (name, _, unknown, score), verdict = printed.split(), guard(photo)
    assert [name, unknown] == [verdict.label_name[0], str(verdict.unknown.item())]
    assert float(score) == pytest.approx(verdict.score.item(), rel=1e-3)
    assert exported.metadata["p_threshold"] == guard.p_threshold

    data = images(5)[0]
    data[2, 0, 3, 3] = np.nan
    found = exported(data)
    assert_agree(found, guard(data))
    assert found["unknown"][2] and found["p_value"][2] == 0
    for place in (sys.prefix, str(Path(sg.__file__).parent)):
        assert place.encode() not in exported.path.read_bytes()


@pytest.mark.parametrize(
    ("kind", "steps", "size"),
    [
        ("cnn", [transforms.Resize(19)], (37, 24)),
        ("cnn", [], (37, 24)),
        ("vit", [], (16, 16)),
        ("cnn", [transforms.Resize((14, 20))], (37, 24)),
        ("cnn", [transforms.CenterCrop((16, 18))], (37, 9)),
    ],
)
def test_the_manuals_example_follows_any_recipe(kind, steps, size, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pictures = list(map(as_picture, images(100)[0]))
    transform = transforms.Compose([*steps, *picture_transform().transforms[1:]])
    guard = sg.Guard(image_model(kind), preprocess=transform, detector="energy").fit(pictures)
    guard.export("guard.onnx")
    pictures[0].resize(size).save("photo.jpg")
    exec(EXAMPLES[0], found := {})
    assert_agree(found, guard("photo.jpg"))


def test_the_manuals_example_serves_a_model_of_one_channel(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pictures = list(map(as_picture, images(100)[0]))
    model = nn.Sequential(nn.Conv2d(1, 2, 3, 4), nn.Flatten(), nn.Linear(32, 3))
    transform = transforms.Compose([transforms.Resize((16, 16)), transforms.ToTensor()])
    guard = sg.Guard(model, preprocess=transform, detector="energy").fit(pictures)
    guard.export("guard.onnx")
    pictures[0].save("photo.jpg")
    exec(EXAMPLES[0], found := {})
    assert_agree(found, guard("photo.jpg"))


@pytest.mark.parametrize(("kind", "added"), [("xlnet", []), ("bert", ["omega"])])
def test_a_prefix_and_left_padding_are_exported(kind, added, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = tokenizer()
    words.add_tokens(added)
    guard = sg.Guard(build(kind), preprocess=words, prefix="alpha beta ").fit(texts(100)[0])
    exported = Exported(guard, tmp_path)
    assert exported.metadata["prefix"] == "alpha beta "
    rows = [*AROUND_THE_WINDOW, "cat [SEP] dog omega red"]
    assert_agree(exported(["alpha beta " + row for row in rows]), guard(rows))
    exec(EXAMPLES[1], found := {})
    np.testing.assert_allclose(found["score"], guard(found["texts"]).score, rtol=2e-3)


def test_a_model_that_cannot_be_padded_is_refused(tmp_path):
    guard = sg.Guard(build("fnet"), preprocess=tokenizer()).fit(texts(100)[0])
    with pytest.raises(sg.UnsoundError, match="padded"):
        guard.export(tmp_path / "guard.onnx")


@pytest.mark.parametrize("adapter", ["neo", "neo-continual"])
def test_neo_goes_on_from_the_guards_state(adapter, tmp_path):
    features, _, head = blobs(400)
    guard = sg.Guard(head, adapter=adapter).fit(features[:300])
    guard(features[300:310] + 2)
    exported = Exported(guard, tmp_path)
    state = np.array(exported.metadata["state"])
    assert state[0] == guard.adapter.state["rows"] == 10
    stream = features[310:] + 2
    stream[20, 0] = torch.nan
    for batch in stream.split([1, 40, 49]):
        found = exported(batch, state=state)
        state = found["next_state"]
        assert_agree(found, guard(batch))
    guard.reset()
    assert_agree(exported(stream[:30], state=np.zeros_like(state)), guard(stream[:30]))


def test_a_probe_on_a_half_precision_model(tmp_path):
    data, labels = images(120)
    guard = sg.Guard(image_model().bfloat16(), head="probe").fit((data, labels))
    before = guard(data)
    found = Exported(guard, tmp_path)(data)
    assert (found["logits"].argmax(1) == before.label.numpy()).mean() > 0.95
    assert torch.equal(guard(data).score, before.score)


def test_what_needs_a_backward_pass_is_refused(tmp_path):
    data = images(100)[0]
    cases = {"gradpca": {"detector": GradPCA(layers=("3",))}, "tent": {"adapter": "tent"}}
    for name, options in cases.items():
        with pytest.raises(sg.UnsoundError, match=name):
            sg.Guard(image_model(), **options).fit(data).export(tmp_path / "guard.onnx")


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class TwoFaced(nn.Module):
    def forward(self, x):
        return x * 1.1 if torch.compiler.is_exporting() else x


@pytest.mark.parametrize(("layer", "reason"), [(Branching, "guard on"), (TwoFaced, "disagree")])
def test_a_failed_export_keeps_the_old_file(layer, reason, tmp_path):
    features, _, head = blobs(200)
    (path := tmp_path / "guard.onnx").write_text("old")
    with pytest.raises(sg.ShiftguardError, match=f"Sequential with energy .*{reason}"):
        sg.Guard(nn.Sequential(layer(), head), detector="energy").fit(features).export(path)
    assert [x.read_text() for x in tmp_path.iterdir()] == ["old"]
