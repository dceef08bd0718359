"""When `auto` judges patches, and that it then sees all of each image."""

import io

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from striped_parts import CROPPING, guard, model, part, parts, peak
from torch import nn
from torchvision import transforms

import shiftguard as sg
from shiftguard.modalities.image.whole import MOST_TILES, Frame


def unfitted(module=None, **options):
    return sg.Guard(module or model(), preprocess=CROPPING, false_alarms=0.2, **options)


def photos(rows):
    colours = np.random.default_rng(0).integers(256, size=(rows, 3)).tolist()
    tints = (Image.new("RGB", (96, 96), tuple(x)) for x in colours)
    return [Image.blend(x, tint, 0.5) for x, tint in zip(parts(rows), tints, strict=True)]


@pytest.mark.parametrize("detector", ["auto", "ap-ood"])
@pytest.mark.parametrize("size", [(768, 96), (96, 768)])
def test_a_small_defect_at_either_end_of_a_long_part_is_found(detector, size):
    spots = [(0.01, 0.3), (0.99, 0.8)] if size[0] > size[1] else [(0.3, 0.01), (0.8, 0.99)]
    fitted = guard("timm-vit", detector, size)
    verdict = fitted([part(100, size, spot) for spot in spots])
    assert verdict.unknown.all()
    assert verdict.heatmap.shape[1:] == (size[1] // 12, size[0] // 12)
    for heatmap, spot in zip(verdict.heatmap, spots, strict=True):
        assert np.abs((np.array(peak(heatmap)) - spot) * size).max() <= 12


@pytest.mark.parametrize(
    "preprocess",
    [
        CROPPING,
        lambda image: CROPPING(image).flip(0),
        transforms.Compose([transforms.CenterCrop(64), transforms.ToTensor()]),
        hf.BitImageProcessor(size={"shortest_edge": 80}, crop_size={"height": 64, "width": 64}),
    ],
    ids=["recipe", "function", "crop", "processor"],
)
def test_any_preprocessing_shows_exactly_the_whole_image(preprocess):
    modality = guard("hf-registers", preprocess=preprocess).model.modality
    picture = part(0, (120, 90), spot=(0.02, 0.02))
    seen = modality.prepare([picture])[0].main[0]
    whole = picture.resize((64, 64), Image.Resampling.BICUBIC)
    pairs = torch.stack([seen[1].flatten(), torch.tensor(np.array(whole)[..., 1]).flatten()])
    assert pairs.corrcoef()[0, 1] > 0.9999


def test_the_tiles_follow_the_shapes_and_are_bounded():
    frame = Frame(64, 64, 0, 0, 64, 64)
    assert frame.grid_for([(640, 480)] * 5 + [(1000, 400)]) == (1, 1)
    assert frame.grid_for([(100, 100)] * 8 + [(900, 100)] * 2) == (1, 3)
    assert frame.grid_for([(100, 9000)]) == (MOST_TILES, 1)


def test_the_heatmap_is_of_the_upright_image():
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    part(100, (192, 96), (0.9, 0.2)).rotate(90, expand=True).save(file, "png", exif=exif)
    verdict = guard(size=(192, 96))([file.getvalue(), b"no image"])
    assert peak(verdict.heatmap[0]) == pytest.approx((0.9, 0.2), abs=0.1)
    assert verdict.error[1] and verdict.heatmap[1].isnan().all()


def test_rows_that_all_fail_have_heatmaps_too():
    verdict = guard()([b"no image"] * 2)
    assert verdict.heatmap.ndim == 3 and len(verdict.heatmap) == 2


def test_images_with_classes_are_judged_as_the_model_sees_them():
    labels = [0] * 70 + [1] * 30  # sorted, so the first batch has one class
    for data in (parts(100), labels), iter(zip(parts(100), labels, strict=True)):
        fitted = unfitted().fit(data)
        assert fitted.model.modality.view is None and fitted(parts(1)).heatmap is None
    assert guard("torchvision-resnet")(parts(1)).heatmap is None


def test_one_label_is_no_classes_and_an_iterator_loses_no_row():
    fitted = unfitted().fit((x, "good") for x in parts(300))
    assert fitted.fitted.rows.fitting + fitted.fitted.rows.calibration == 300
    assert fitted(parts(1)).heatmap is not None
    assert fitted.fit((parts(40), [0, 1] * 20)).model.modality.view is None


def test_a_general_classifier_inspects_parts_and_not_photos():
    classifier = nn.Sequential(model(), nn.Linear(16, 1000))
    assert unfitted(classifier).fit(photos(32))(parts(1)).heatmap is None
    fitted = unfitted(classifier).fit(parts(32))
    assert fitted([part(100, spot=(0.96, 0.5))]).unknown.all()
    with pytest.raises(sg.ShiftguardError, match="Pass the images themselves"):
        fitted(torch.stack([*map(CROPPING, parts(2))]))


def test_the_whole_image_leads_among_varied_images():
    assert unfitted().fit(photos(32)).detector.patches.lead < 0 < guard().detector.patches.lead


def test_an_image_that_is_odd_as_a_whole_is_still_found():
    """Each of its patches is normal, and only their mix is not."""

    def halves(seed, share):
        image = part(seed)
        image.paste(part(seed + 1).rotate(90).crop((0, 0, 96, round(96 * share))))
        return image

    fitted = unfitted().fit([halves(seed, 0.5) for seed in range(0, 120, 2)])
    assert fitted(parts(8, first=200)).unknown.all()


def test_the_promise_holds_on_new_parts():
    fitted = sg.Guard(model(), preprocess=CROPPING, false_alarms=0.1, certainty=0.999)
    fitted.fit(parts(300))
    assert fitted(parts(300, first=1000)).unknown.float().mean() <= 0.1


def test_sixteen_bit_images_are_inspected():
    def deep(image):
        return np.asarray(image.convert("L")).astype(np.uint16) * 16

    fitted = unfitted().fit([*map(deep, parts(32))])
    verdict = fitted([deep(part(100, spot=(0.95, 0.5)))])
    assert peak(verdict.heatmap[0]) == pytest.approx((0.95, 0.5), abs=0.1)


def test_a_corruption_reaches_the_tiles():
    modality = guard(size=(192, 96)).model.modality
    row = modality.mapped(part(0, (192, 96)), lambda x: x + 1)
    clean, shifted = (modality.prepare([x])[0] for x in (part(0, (192, 96)), row))
    torch.testing.assert_close(shifted.tiles, clean.tiles + 1)


def test_data_that_has_a_length_and_can_be_read_once_loses_no_row():
    class Once:
        rows = iter(parts(100))

        def __len__(self):
            return 100

        def __iter__(self):
            return self.rows

    rows = unfitted().fit(Once()).fitted.rows
    assert rows.fitting + rows.calibration == 100


def test_a_preprocessing_that_takes_one_size_is_left_alone():
    def strict(image):
        return transforms.functional.to_tensor(image).reshape(3, 256, 256)

    verdict = guard(size=(256, 256), preprocess=strict)([part(100, (256, 256), (0.95, 0.1))])
    assert peak(verdict.heatmap[0]) == pytest.approx((0.95, 0.1), abs=0.06)


@pytest.mark.parametrize("label", ["good", 0])
def test_a_general_classifier_ignores_the_one_label_of_good_parts(label):
    classifier = nn.Sequential(model(), nn.Linear(16, 1000))
    fitted = unfitted(classifier, classes=[f"c{x}" for x in range(1000)])
    fitted.fit((parts(32), [label] * 32))
    assert fitted([part(100, spot=(0.96, 0.5))]).unknown.all() and fitted.accuracy is None


@pytest.mark.parametrize(
    "change",
    [
        lambda image: image.crop((0, 0, image.width // 2, image.height // 2)),
        lambda image: image.crop((200, 150, 300, 250)),
        lambda image: image.rotate(90),
        transforms.Pad(150),
    ],
    ids=["corner", "region", "turn", "pad"],
)
def test_a_preprocessing_that_moves_the_image_is_kept_and_said(change):
    with pytest.warns(UserWarning, match="It is kept as it is"):
        fitted = guard(size=(320, 320), preprocess=lambda image: CROPPING(change(image)))
    picture = part(100, (320, 320))
    assert torch.equal(
        fitted.model.modality.prepare([picture])[0].main[0], CROPPING(change(picture))
    )
    assert fitted([picture]).heatmap is not None
