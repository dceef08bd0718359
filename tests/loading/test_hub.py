"""Models by name, from a cache that the tests fill, with the hub out of reach."""

import json

import huggingface_hub
import pytest
import torch
import torchvision
import transformers as hf
from loading.zoo import MIXED, assert_close, build, saved, signals
from torch import nn

import shiftguard as sg

from helpers import tokenizer

NAME = "someone/encoder"
FILES = {
    "modules.json": [{"type": f"models.{x}", "path": x} for x in ("Transformer", "Pooling")],
    "Pooling/config.json": {"pooling_mode_cls_token": True},
    "sentence_bert_config.json": {"max_seq_length": 9},
    "config_sentence_transformers.json": {},
}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "cache" / "models--someone--encoder"


def publish(cache, commit, files=FILES):
    folder = saved(cache / "snapshots" / commit, build("bert", hf.AutoModel), tokenizer())
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    (cache / "refs").mkdir(exist_ok=True)
    (cache / "refs" / "main").write_text(commit)
    return folder


def test_a_cached_model_keeps_its_pooling_and_window(cache):
    publish(cache, "a" * 40)
    model = sg.Guard(NAME).model
    assert (model.pooling.mode, model.modality.window) == ("cls", 9)


@pytest.mark.parametrize("file", FILES)
def test_a_file_that_cannot_be_asked_for_is_not_taken_to_be_absent(file, cache):
    (publish(cache, "a" * 40) / file).unlink()
    for model in (NAME, hf.AutoModel.from_pretrained(NAME)):
        with pytest.raises(sg.ShiftguardError, match=f"does not answer for its {file}"):
            sg.Guard(model)


def test_a_file_that_the_hub_has_denied_is_absent(cache):
    publish(cache, "a" * 40, {})
    (cache / ".no_exist" / ("a" * 40)).mkdir(parents=True)
    (cache / ".no_exist" / ("a" * 40) / "modules.json").touch()
    assert sg.Guard(NAME).model.pooling.mode == "mean"


def test_a_saved_guard_keeps_its_revision(cache, tmp_path):
    first = publish(cache, "a" * 40)
    guard = sg.Guard(NAME, detector=None)
    guard.save(tmp_path / "guard")
    publish(cache, "b" * 40)
    (first / "modules.json").unlink()  # the guard holds what it said
    sg.load(tmp_path / "guard").save(tmp_path / "again")
    assert_close(signals(sg.load(tmp_path / "again")).features, signals(guard).features)
    assert not torch.allclose(signals(NAME, MIXED).features, signals(guard).features)


@pytest.mark.parametrize(
    "path",
    ["best.pt", "runs/last.CKPT", "a/b.safetensors", "./model", "~/nil", "a/b/c", "out/x", "file"],
)
def test_a_path_is_not_looked_up_on_the_hub(path, cache, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "out").mkdir(), (tmp_path / "file").touch()
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: pytest.fail("asked"))
    with pytest.raises(sg.ShiftguardError, match=r"no model folder|is a file"):
        sg.Guard(path)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("YolosForObjectDetection", "an object detector"),
        ("SegformerForSemanticSegmentation", "a segmentation model"),
        ("GLPNForDepthEstimation", "a model that answers for each pixel"),
        ("BertForTokenClassification", "a token classifier"),
        ("DistilBertForQuestionAnswering", "a question-answering model"),
        ("WhisperForConditionalGeneration", "a speech model"),
        ("Wav2Vec2ForCTC", "a speech model"),
        ("BlipForConditionalGeneration", "a model of images with texts"),
    ],
)
def test_other_kinds_of_model_are_named(name, cause, tmp_path):
    kind = getattr(hf, name)
    config = kind.config_class(architectures=[name])
    with torch.device("meta"):
        module = kind(config)
    for model in (module, saved(tmp_path, config)):  # before any weight is read
        with pytest.raises(sg.ShiftguardError, match=f"^[^\n]* is {cause}, [^\n]*$"):
            sg.Guard(model)


@pytest.mark.filterwarnings("ignore")
def test_other_objects_are_named():
    layer, zoo = nn.Linear(2, 2), torchvision.models
    with torch.device("meta"):
        segmenter = zoo.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None)
        detector = zoo.detection.fcos_resnet50_fpn(weights_backbone=None)
    for model, cause in (
        (torch.jit.script(layer), "TorchScript"),
        (torch.jit.trace(layer, torch.ones(1, 2)), "TorchScript"),
        (layer.state_dict(), "weights but no network"),
        (segmenter, "segmentation model"),
        (detector, "object detector"),
    ):
        with pytest.raises(sg.ShiftguardError, match=cause):
            sg.Guard(model)
