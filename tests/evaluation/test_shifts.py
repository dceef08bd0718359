import re
import subprocess
import sys

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision import transforms

import shiftguard as sg
from shiftguard.evaluation.stress.shifts import named_shifts
from shiftguard.modalities.corruptions import CORRUPTIONS, corrupt
from shiftguard.modalities.text.shifts import TEXT_SHIFTS, shift_text
from shiftguard.models import load_model

SENTENCE = "The quick, brown fox\tjumps over 2 lazy Ünïcode dogs! " * 20


def picture(height=40, width=48):
    return np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_a_corruption_is_repeatable_and_spares_the_global_generator(name):
    image = picture(20, 36)  # smaller than the library takes
    np.random.seed(5)
    first = corrupt(image, name, 4, seed=1)
    assert np.random.random() == np.random.RandomState(5).random()
    assert (first.shape, first.dtype) == (image.shape, np.uint8) and (first != image).any()
    assert np.array_equal(first, corrupt(image, name, 4, seed=1))


def test_the_installed_opencv_needs_no_display():
    assert re.search(r"GUI: +NONE", cv2.getBuildInformation())


def test_an_opencv_that_does_not_load_is_named(tmp_path):
    (tmp_path / "cv2.py").write_text("raise ImportError('libGL.so.1: cannot open shared object')")
    script = """
import numpy as np, pytest, shiftguard as sg
from shiftguard.modalities.corruptions import corrupt
with pytest.raises(sg.ShiftguardError, match="libGL.*headless"):
    corrupt(np.zeros((32, 32, 3), np.uint8), "fog", 1, 0)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_pixels_are_corrupted_after_the_crop_and_before_the_normalisation():
    crop = [transforms.Resize(40), transforms.CenterCrop(32)]
    rest = [transforms.ToTensor(), transforms.Normalize([0.4, 0.5, 0.6], [0.3, 0.2, 0.1])]
    model = load_model(nn.Identity(), preprocess=transforms.Compose(crop + rest))
    image, shift = (
        Image.fromarray(picture(60, 70)),
        named_shifts(model.modality, ["Fog:2"], 5)["fog:2"],
    )
    pixels = corrupt(np.array(transforms.Compose(crop)(image)), "fog", 2, seed=7)
    for row in (image, transforms.Compose(crop + rest)(image)):
        torch.testing.assert_close(
            shift.finish(shift.apply(row, 7)), transforms.Compose(rest)(pixels)
        )


def test_bare_tensors_must_be_pixels():
    shift = named_shifts(load_model(nn.Identity()).modality, ["contrast"], 5)["contrast"]
    grey = torch.rand(1, 32, 32)
    faint = shift.finish(shift.apply(grey, 0))
    torch.testing.assert_close(faint, (grey - grey.mean()) * 0.05 + grey.mean(), atol=0.005, rtol=0)
    with pytest.raises(sg.ShiftguardError, match="preprocess="):
        shift.apply(grey - 0.5, 0)
    with pytest.raises(sg.ShiftguardError, match="shifted="):
        shift.apply(torch.rand(12), 0)


@pytest.mark.parametrize("name", TEXT_SHIFTS)
def test_a_text_shift_is_repeatable_and_leaves_some_text(name):
    assert shift_text(SENTENCE, name, 3, 1) == shift_text(SENTENCE, name, 3, 1) != SENTENCE
    for seed in range(30):
        assert all(shift_text(text, name, 5, seed).strip() for text in ("a", "!!", "猫", "aa"))


@pytest.mark.parametrize("severity", [1, 5])
def test_severity_sets_the_share_of_words_with_a_typo(severity):
    words = ["Keyboard"] * 2000
    typed = shift_text(" ".join(words), "typos", severity, 0).split()
    assert len(typed) == len(words) and {len(word) for word in typed} == {7, 8, 9}
    assert 1 - typed.count("Keyboard") / 2000 == pytest.approx(severity / 10, abs=0.03)
