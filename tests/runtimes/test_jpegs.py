"""TorchCodec's way through a JPEG, beside Pillow's."""

import io
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

import shiftguard as sg
from shiftguard.modalities import workers
from shiftguard.modalities.image import jpegs
from shiftguard.modalities.image.recipe import ImageRecipe

from helpers import image_model, picture_transform

LEVELS = [0], [1 / 255]
PILLOW = ImageRecipe([40], [32, 36], "bicubic", *LEVELS)


def file(size=(120, 90), seed=0, mode="RGB", kind="jpeg", turn=1, **options):
    coarse = np.random.default_rng(seed).integers(256, size=(9, 12, 3), dtype=np.uint8)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = turn
    image = Image.fromarray(coarse).resize(size, Image.BICUBIC).convert(mode)
    image.save(saved := io.BytesIO(), kind, exif=exif, quality=95, subsampling=0, **options)
    return saved.getvalue()


@pytest.fixture(params=["cpu", "cuda"])
def batched(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return lambda recipe: replace(recipe, codec_from=0).on_device(torch.device(request.param))


def assert_like_pillow(quick, recipe, files):
    (found, errors), (expected, reasons) = (x.prepare(files) for x in (quick, recipe))
    gaps = (found.main.cpu() - expected.main).abs()
    assert errors == reasons and gaps.mean() < (0.1 if found.main.is_cpu else 1)
    assert gaps.max() < (2.01 if found.main.is_cpu else 16)


@pytest.mark.parametrize(
    "recipe",
    [
        PILLOW,
        ImageRecipe([24, 48], None, "bilinear", *LEVELS),
        ImageRecipe([20], [32, 32], "bicubic", *LEVELS),
        ImageRecipe([40], [32, 32], "lanczos", *LEVELS),
    ],
)
def test_any_mix_of_files_gives_pillows_pixels_and_errors(batched, recipe):
    files = [file((60 + 17 * turn, 150 - 9 * turn), turn, turn=turn) for turn in range(1, 9)]
    files += [file(mode="L"), file(mode="CMYK"), file(kind="png"), file(progressive=True)]
    files += [file((20, 30)), file()[:-900], file()[:400] + b"\xff\xd9", b"", None, file((404, 4))]
    taken = [x for x in (jpegs.Jpeg.of(x, 0) for x in files) if x]
    assert sum(x is not None for x in jpegs.decoded(taken, torch.device("cpu"))) == 5
    assert_like_pillow(batched(recipe), recipe, files)


def test_a_rows_pixels_and_digest_do_not_depend_on_its_batch(batched):
    recipe, files = batched(PILLOW), [file(seed=0), file(kind="png", seed=1), file(seed=2)]
    together = recipe.prepare([*files, file()[:400] + b"\xff\xd9"])[0]
    alone = [recipe.prepare([x])[0] for x in files]
    assert torch.equal(together.main, torch.cat([x.main for x in alone]))
    assert torch.equal(together.digests(), torch.cat([x.digests() for x in alone]))
    assert len(together.digests().unique()) == 3


def test_on_a_cpu_only_large_photos_leave_pillow():
    recipe = PILLOW.quickest_for(torch.device("cpu"))
    small, large = file((640, 480)), file((2400, 1800), turn=6)
    assert torch.equal(recipe.prepare([small])[0].main, PILLOW.prepare([small])[0].main)
    assert jpegs.Jpeg.of(large, recipe.codec_from)
    assert_like_pillow(recipe, PILLOW, [small, large])


def test_the_decoder_that_set_the_threshold_is_saved(tmp_path):
    model, files = image_model(), [file(seed=seed) for seed in range(120)]
    guard = sg.Guard(model, preprocess=picture_transform())
    guard = guard.with_modality(replace(guard.model.modality, codec_from=0)).fit(files)
    guard.save(tmp_path)
    loaded = sg.load(tmp_path, model)
    assert loaded.model.modality.codec_from == 0
    assert torch.equal(loaded(files[:9]).score, guard(files[:9]).score)


def test_worker_processes_decode_as_threads_do():
    recipe, files = replace(PILLOW, codec_from=0), [file(kind="png"), b"none"]
    (row, error), own = workers.in_processes(recipe._row_or_error, files), recipe.prepare(files)
    assert torch.equal(recipe.collate([row]).main, own[0].main) and str(error) == own[1][1]
