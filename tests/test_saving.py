import errno
import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torchvision.transforms.functional import to_tensor

import shiftguard as sg

from helpers import (
    as_picture,
    assert_same_verdicts,
    blobs,
    image_model,
    images,
    picture_transform,
    text_model,
    texts,
    tokenizer,
)

FEATURES, _, HEAD = blobs(200)
PICTURES = list(map(as_picture, images(100)[0]))


@pytest.fixture
def saved(tmp_path):
    sg.Guard(HEAD).fit(FEATURES).save(tmp_path / "guard")
    return tmp_path / "guard"


def test_a_model_by_name_comes_back_with_its_probe_and_tokenizer(tmp_path):
    text_model("encoder").save_pretrained(tmp_path / "model")
    guard = sg.Guard(tmp_path / "model", preprocess=tokenizer()).fit(texts(200))
    guard.save(tmp_path / "guard")
    loaded, data = sg.load(tmp_path / "guard"), texts(9, seed=1)[0]
    assert loaded.classes == guard.classes
    assert_same_verdicts(guard(data), loaded(data), tolerance=0)
    assert {path.suffix for path in (tmp_path / "guard").iterdir()} == {".json", ".safetensors"}


def test_a_stock_transform_is_saved_and_a_function_is_passed_again(tmp_path):
    for preprocess, again in ((picture_transform(), None), (to_tensor, to_tensor)):
        guard = sg.Guard(image_model(), preprocess=preprocess).fit(PICTURES)
        guard.save(tmp_path)
        loaded = sg.load(tmp_path, image_model(), preprocess=again)
        assert_same_verdicts(guard(PICTURES), loaded(PICTURES), tolerance=0)
    assert len(list(tmp_path.iterdir())) == 2
    with pytest.raises(sg.ShiftguardError, match="preprocess="):
        sg.load(tmp_path, image_model())(PICTURES)


def test_a_module_must_be_passed_again_with_the_same_weights(saved):
    with pytest.raises(sg.ShiftguardError, match="Pass it again"):
        sg.load(saved)
    with pytest.raises(sg.ShiftguardError, match="weights"):
        sg.load(saved, nn.Linear(12, 5))


def edit_manifest(folder, old, new):
    (folder / "guard.json").write_text((folder / "guard.json").read_text().replace(old, new))


def flip_a_byte(folder):
    (path,) = folder.glob("*.safetensors")
    blob = bytearray(path.read_bytes())
    blob[-1] ^= 1
    path.write_bytes(blob)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip_a_byte, "checksum"),
        (lambda folder: next(folder.glob("*.safetensors")).unlink(), "damaged"),
        (lambda folder: (folder / "guard.json").write_text("{"), "damaged"),
        (lambda folder: (folder / "guard.json").write_text("[]"), "damaged"),
        (lambda folder: (folder / "guard.json").unlink(), "not a saved guard"),
        (lambda folder: edit_manifest(folder, '"format": 2', '"format": 3'), "Upgrade"),
        (lambda folder: edit_manifest(folder, '"rank"', '"rang"'), "damaged"),
        (
            lambda folder: edit_manifest(folder, '"part": "threshold"', '"part": "os.system"'),
            "not defined",
        ),
    ],
)
def test_damage_is_named(saved, damage, message):
    damage(saved)
    with pytest.raises(sg.ShiftguardError, match=message):
        sg.load(saved, HEAD)


@pytest.mark.parametrize("step", ["write_bytes", "write_text", "replace"])
@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_the_old_guard_survives_a_failed_save(saved, monkeypatch, step, failure):
    before = sg.load(saved, HEAD)(FEATURES)

    def fail(*args, **kwargs):
        raise failure

    other = sg.Guard(HEAD, detector="knn").fit(FEATURES)
    with monkeypatch.context() as patch, pytest.raises((sg.ShiftguardError, KeyboardInterrupt)):
        patch.setattr(Path, step, fail)
        other.save(saved)
    assert_same_verdicts(before, sg.load(saved, HEAD)(FEATURES), tolerance=0)


def test_other_folders_are_not_written_to(saved, tmp_path):
    (tmp_path / "guard.json").write_text(json.dumps({"someone": "else's"}))
    with pytest.raises(sg.ShiftguardError, match="holds other files"):
        sg.load(saved, HEAD).save(tmp_path)


def test_a_guard_of_format_1_still_opens():
    folder = Path(__file__).parent / "format_1"
    expected = json.loads((folder / "expected.json").read_text())
    model = nn.Linear(6, 3)
    model.load_state_dict({name: torch.tensor(expected[name]) for name in ("weight", "bias")})
    verdict = sg.load(folder / "guard", model)(torch.tensor(expected["inputs"]))
    for name in ("logits", "score", "p_value"):
        torch.testing.assert_close(
            getattr(verdict, name).float(), torch.tensor(expected[name]), rtol=1e-4, atol=1e-4
        )
