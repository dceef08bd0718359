"""Images of more than 8 bits are judged as their 8-bit originals are."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

import shiftguard as sg
from shiftguard.guard import saving
from shiftguard.guard.guard import SavedGuard
from shiftguard.modalities.image.decoding import decode
from shiftguard.modalities.image.values import FORMAT_1, ValueRange

from helpers import as_picture, image_model, images, picture_transform

COLOUR = np.stack([np.asarray(as_picture(x)) for x in images(100)[0]])
GREY = COLOUR[..., 0].astype(np.int64)
GREY[0, 0, :2] = 0, 255
TWELVE_BITS = (GREY * 16).astype(np.uint16)


def guard_of(preprocess=None, **options):
    options = {"detector": "energy", "preprocess": preprocess or picture_transform()} | options
    return sg.Guard(image_model(), **options)


def expected(pixels=GREY):
    return guard_of(detector=None)([Image.fromarray(x.astype(np.uint8)) for x in pixels]).logits


def save_all(folder, arrays, suffix="tif"):
    folder.mkdir(exist_ok=True)
    for number, array in enumerate(arrays):
        Image.fromarray(array).save(folder / f"{number:03}.{suffix}")
    return folder


@pytest.mark.parametrize(
    ("values", "suffix"),
    [
        (TWELVE_BITS, "png"),
        ((GREY * 257).astype(np.uint16), "png"),
        ((GREY * 4).astype(">u2"), "tif"),
        (GREY.astype(np.uint16), "tif"),
        ((GREY * 16 - 1024).astype(np.int32), "tif"),
        ((GREY * 2**16).astype(np.int32), "tif"),
        ((GREY * 4 + 29000).astype(np.uint16), "png"),
        ((GREY / 255).astype(np.float32), "tif"),
        ((GREY / 100 - 1).astype(np.float32), "tif"),
    ],
)
def test_the_range_comes_from_the_fitting_data(values, suffix, tmp_path):
    folder = save_all(tmp_path, values, suffix)
    torch.testing.assert_close(guard_of().fit(folder)(folder).logits, expected())


@pytest.mark.parametrize("own_function", [False, True])
def test_it_is_saved_and_never_depends_on_the_image(own_function, tmp_path):
    function = (lambda image: picture_transform()(image)) if own_function else None
    guard_of(function).fit(TWELVE_BITS).save(tmp_path)
    loaded = sg.load(tmp_path, image_model(), preprocess=function)
    dark = GREY[:3] // 20
    verdict = loaded(list((dark * 16).astype(np.uint16)))
    torch.testing.assert_close(verdict.logits, expected(dark))


def test_data_is_read_once_and_measured_whole():
    rows = [*GREY[:70].astype(np.uint8), *TWELVE_BITS[70:] // 2]
    guard = guard_of().fit(iter(rows), train=iter(TWELVE_BITS[:9]))
    assert guard.fitted.rows.fitting + guard.fitted.rows.calibration == 100
    torch.testing.assert_close(guard(DataLoader(TWELVE_BITS, 32)).logits, expected())
    assert guard.fit((GREY * 257).astype(np.uint16)).model.modality.value_range[1] == 65535


def test_images_outside_the_range_are_named():
    guard, image = guard_of().fit(TWELVE_BITS), TWELVE_BITS[0]
    assert "guard's range is 0 to 4095" in guard([image * 4]).error[0]
    with pytest.warns(UserWarning, match="outside 0 to 4095"):
        assert guard([image + 100]).error == [None]
    stated = guard(sg.Data([image * 4], value_range=(0, 16383)))
    torch.testing.assert_close(stated.logits, expected(GREY[:1]))


def test_a_stated_range_is_kept():
    guard = guard_of().fit(sg.Data(TWELVE_BITS // 2, value_range=(0, 4095)))
    torch.testing.assert_close(guard(TWELVE_BITS).logits, expected())
    with pytest.raises(sg.ShiftguardError, match="higher number"):
        sg.Data([], value_range=(9, 1))


def test_one_hot_pixel_does_not_blacken_the_rest():
    values, guard = TWELVE_BITS.copy(), guard_of()
    values[7, 0, 0] = 65535
    with pytest.raises(sg.ShiftguardError, match=r"row 7 has \d+ to 65535.*--value-range"):
        guard.fit(values)
    assert guard.model.modality.value_range is None


def test_without_a_range_only_full_16_bit_images_are_judged():
    verdict = guard_of(detector=None)([TWELVE_BITS[0], TWELVE_BITS[0] * 16])
    assert "--value-range" in verdict.error[0]
    torch.testing.assert_close(verdict.logits[1:], expected(GREY[:1]))


def test_a_guard_of_format_1_drops_the_low_byte():
    folder = Path(__file__).parents[1] / "format_1"
    saved = saving.read(folder / "guard", SavedGuard)
    assert saved.value_range == FORMAT_1
    picture = decode(TWELVE_BITS[0], value_range=FORMAT_1)
    assert np.array_equal(np.asarray(picture)[..., 0], TWELVE_BITS[0] >> 8)


def test_compare_measures_too():
    options = {"preprocess": picture_transform(), "detectors": "energy"}
    deep, plain = (
        sg.compare(image_model(), x, x[:20].transpose(0, 2, 1) // 2 // step * step, **options)
        for x, step in ((TWELVE_BITS, 16), (GREY.astype(np.uint8), 1))
    )
    assert deep.records()[0]["auroc"] == plain.records()[0]["auroc"]


def png_of_16_bit_colour(values):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = struct.pack(">IIBBBBB", values.shape[1], len(values), 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (b"IHDR" + header, b"IDAT" + rows, b"IEND")))


def test_12_bit_colour():
    files = list(map(png_of_16_bit_colour, COLOUR.astype(np.uint16) * 16))
    picture = decode(files[0], value_range=ValueRange(0, 4095, "stated"))
    assert np.array_equal(picture, COLOUR[0])
    torch.testing.assert_close(guard_of().fit(files)(files).logits, expected(COLOUR))


def test_signed_bytes(tmp_path):
    stored = (GREY[0] - 128).astype(np.int8).view(np.uint8)
    Image.fromarray(stored).save(tmp_path / "a.tif", tiffinfo={339: 2})
    picture = decode(tmp_path / "a.tif", value_range=ValueRange(-128, 127, "stated"))
    assert np.array_equal(np.asarray(picture)[..., 0], GREY[0])


@pytest.mark.parametrize("stated", [None, (0, 4095)])
def test_stress_measures_too(stated):
    labels = expected().argmax(1)
    options = {"preprocess": picture_transform(), "adapters": "auto", "shifts": "contrast"}
    deep, plain = (
        sg.stress(image_model(), data, rows=32, **options).records()
        for data in (
            sg.Data((TWELVE_BITS, labels), value_range=stated),
            (GREY.astype("u1"), labels),
        )
    )
    assert [x["accuracy"] for x in deep] == [x["accuracy"] for x in plain]


@pytest.mark.parametrize("kind", [np.int64, np.uint32])
def test_wide_integer_arrays_are_images(kind):
    guard = guard_of().fit(GREY.astype(kind))
    torch.testing.assert_close(guard(GREY.astype(kind)).logits, expected())


@pytest.mark.parametrize("suffix", ["ppm", "jp2"])
def test_colour_that_would_be_cut_to_black_is_an_error(suffix, tmp_path):
    cv2 = pytest.importorskip("cv2")
    grey = np.full((64, 64, 3), 200, np.uint16)
    cv2.imwrite(str(tmp_path / f"12.{suffix}"), grey * 16)
    cv2.imwrite(str(tmp_path / f"16.{suffix}"), grey * 257)
    assert np.abs(np.asarray(decode(tmp_path / f"16.{suffix}")) - 200.0).max() <= 1
    with pytest.raises(sg.ShiftguardError, match="would look black"):
        decode(tmp_path / f"12.{suffix}")
