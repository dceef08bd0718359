"""Arrays, grey models, files of several pages, and folders as people lay them out."""

import itertools

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.transforms.functional import to_tensor

import shiftguard as sg
from shiftguard.data import open_data
from shiftguard.modalities.image.decoding import decode

from helpers import as_picture, image_model, images, picture_transform

PICTURES = list(map(as_picture, images(100)[0]))
FIRST, SECOND = PICTURES[:2]


def test_arrays_of_pixels_are_preprocessed(tmp_path):
    guard = sg.Guard(image_model(), detector=None, preprocess=picture_transform())
    stack, expected = np.stack(PICTURES[:5]), guard(PICTURES[:5]).logits
    np.save(tmp_path / "a.npy", stack)
    forms = [stack, list(stack), (stack, [0] * 5), {"image": stack}, tmp_path / "a.npy"]
    for form in [*forms, torch.from_numpy(stack), DataLoader(stack, 3)]:
        torch.testing.assert_close(guard(form).logits, expected)
    torch.testing.assert_close(guard(stack[0]).logits, expected[:1])
    with pytest.raises(sg.ShiftguardError, match="channels first"):
        guard(stack[0].transpose(2, 0, 1))


class Rows(nn.Module):
    def forward(self, x):
        return x.reshape(-1, 256)


class Green(nn.Module):
    def forward(self, x):
        return x[:, [1]]


def convolution():
    return nn.Conv2d(1, 4, 3), nn.Flatten(), nn.Linear(4 * 14 * 14, 4)


@pytest.mark.parametrize(
    ("layers", "mode"),
    [
        (convolution, "L"),
        (lambda: (Rows(), nn.Linear(256, 4)), "L"),
        (lambda: (Green(), *convolution()[:1], nn.AdaptiveAvgPool2d(1), nn.Flatten()), "RGB"),
    ],
)
@pytest.mark.parametrize(
    "transform",
    [to_tensor, transforms.Compose([transforms.ToTensor(), transforms.Normalize([0.5], [0.2])])],
)
def test_a_model_of_one_channel(layers, mode, transform, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(*layers(), nn.Linear(4, 3)).eval()
    pictures = [picture.convert(mode) for picture in PICTURES]
    sg.Guard(model, detector="energy", preprocess=transform).fit(pictures).save(tmp_path)
    verdict = sg.load(tmp_path, model, preprocess=transform)(pictures)
    torch.testing.assert_close(verdict.logits, model(torch.stack(list(map(transform, pictures)))))


@pytest.mark.parametrize("suffix", ["tif", "gif", "webp", "png"])
def test_several_pages_are_an_error(suffix, tmp_path):
    FIRST.save(path := tmp_path / f"a.{suffix}", save_all=True, append_images=[SECOND])
    with Image.open(path) as opened:
        for item in (path, opened):
            with pytest.raises(sg.ShiftguardError, match="several pages"):
                decode(item)


def test_a_thumbnail_or_a_phones_second_picture_is_no_page(tmp_path):
    from PIL.TiffImagePlugin import AppendingTiffWriter

    with AppendingTiffWriter(tmp_path / "a.tif", new=True) as file:
        SECOND.resize((4, 4)).save(file, "TIFF", tiffinfo={254: 1})
        file.newFrame()
        FIRST.save(file, "TIFF")
    assert np.array_equal(decode(tmp_path / "a.tif"), FIRST)
    FIRST.save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[SECOND.resize((4, 4))])
    assert decode(tmp_path / "a.jpg").size == FIRST.size


def folder_of(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        FIRST.save(root / name, "PNG")
    return root


def rows_of(path):
    return [row for batch in open_data(path, "image").batches(9) for row in batch.rows()]


def test_images_are_told_by_content_and_other_files_are_counted(tmp_path):
    folder_of(tmp_path, "a", "b.2026-01-01", "c.jpg_large")
    for name in ("d.dcm", "e.mp4", "f", "notes.txt"):
        (tmp_path / name).write_text("no picture")
    with pytest.warns(UserWarning, match=r"Skipped 2 files.*e\.mp4"):
        assert [row.item.name[0] for row in rows_of(tmp_path)] == list("abcd")
    assert len(rows_of(tmp_path / "a")) == 1


@pytest.mark.parametrize("linked_from_outside", [False, True])
def test_cross_linked_folders_give_each_image_once(linked_from_outside, tmp_path):
    root = folder_of(tmp_path / "real", *(f"{name}/{name}.png" for name in "abcdef"))
    for name, other in itertools.permutations("abcdef", 2):
        (root / name / other).symlink_to(root / other)
    if linked_from_outside:
        assert sorted(row.item.stem for row in rows_of(root / "c")) == list("abcdef")
    else:
        assert [(row.item.stem, row.label) for row in rows_of(root)] == [(x, x) for x in "abcdef"]


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (["train/cat/1.png", "val/dog/2.png"], ["cat", "dog"]),
        (["pets/Testing/cat/1.png", "pets/Training/dog/2.png"], ["cat", "dog"]),
        (["seg_pred/1.png", "seg_test/cat/2.png", "seg_train/dog/3.png"], [None, "cat", "dog"]),
        (["train2017/1.png", "val2017/2.png"], [None, None]),
    ],
)
def test_splits_are_no_classes(names, labels, tmp_path):
    with pytest.warns(UserWarning, match="holds the splits"):
        assert [row.label for row in rows_of(folder_of(tmp_path, *names))] == labels


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (["bus/red/1.png", "train/steam/2.png"], ["bus", "train"]),
        (["cat/train/1.png", "dog/val/2.png"], ["cat", "dog"]),
        (["train/cat/1.png", "train/dog/2.png"], ["cat", "dog"]),
    ],
)
def test_a_class_may_be_called_train(names, labels, tmp_path):
    assert [row.label for row in rows_of(folder_of(tmp_path, *names))] == labels


def test_stress_with_a_transform_that_takes_only_grey():
    def transform(image):
        return torch.tensor(np.array(image.resize((16, 16)))).view(1, 16, 16) / 255

    model, pictures = nn.Sequential(*convolution()).eval(), [x.convert("L") for x in PICTURES]
    labels = model(torch.stack(list(map(transform, pictures)))).argmax(1)
    options = {"preprocess": transform, "adapters": [], "shifts": "contrast", "rows": 16}
    assert sg.stress(model, (pictures, labels), **options).mean("none", "single", "clean") == 1
