"""PatchCore's distances, its bank, and the layers that it reads."""

import pytest
import torch
from striped_parts import CROPPING, MODELS, guard, model, part, parts, peak
from torch.nn import functional as F

import shiftguard as sg
from shiftguard.core import Inputs, Reference, Signals
from shiftguard.detectors import PatchCore
from shiftguard.detectors.patchcore import bank
from shiftguard.models.patches import Patches

from helpers import blobs, generator, image_model, images

KEY = "patches of a"


def patches(rows, seed=0, width=6):
    values = torch.randn(rows, 3, 4, width, generator=generator(seed))
    return Signals(values.mean((1, 2)), None, {KEY: values})


def test_with_every_patch_kept_it_is_the_nearest_distance():
    normal, new = patches(10), patches(5, seed=1)
    detector = PatchCore(bank="coreset", top=2, by_place=False).fit(Reference.of(normal))
    expected = torch.cdist(new.dense(KEY).flatten(1, 2), normal.dense(KEY).view(1, -1, 6)).amin(2)
    torch.testing.assert_close(detector.heatmap(new), expected.view(5, 3, 4), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(detector(new), expected.topk(2).values.mean(1), atol=1e-4, rtol=1e-4)


def test_a_sampled_patch_counts_less_the_lonelier_it_is():
    normal, new = patches(10), patches(5, seed=1)
    kept = normal.dense(KEY).flatten(0, 2)
    lonely = torch.cdist(kept, kept).square().topk(32, largest=False).values.mean(1)
    expected = (
        (torch.cdist(new.dense(KEY).flatten(0, 2), kept).square() + lonely / 2).amin(1).sqrt()
    )
    found = PatchCore(bank="sample", by_place=False).fit(Reference.of(normal)).heatmap(new)
    torch.testing.assert_close(found.flatten(), expected, atol=1e-4, rtol=1e-4)


def test_each_place_is_judged_against_the_other_images_there():
    normal, new = patches(10), patches(5, seed=1)
    images = normal.dense(KEY).flatten(1, 2)
    others = [images[torch.arange(10) != row].flatten(0, 1) for row in range(10)]
    usual = torch.stack([torch.cdist(x, y).amin(1) for x, y in zip(images, others, strict=True)])
    plain, placed = (
        PatchCore(bank="coreset", by_place=x).fit(Reference.of(normal)).heatmap(new)
        for x in (False, True)
    )
    most = usual.std(0).median()
    expected = plain - (usual.mean(0) - usual.mean()).clamp(-most, most).view(3, 4)
    torch.testing.assert_close(placed, expected, atol=1e-4, rtol=1e-4)


def test_a_coreset_keeps_a_rare_patch():
    normal = patches(50)
    normal.dense(KEY)[7, 1, 2] = 9
    detector = PatchCore(bank="coreset", bank_size=8, by_place=False).fit(Reference.of(normal))
    assert len(detector.memory.patches) == 8
    assert detector.heatmap(normal)[7, 1, 2] < 0.05


def test_a_defect_off_the_normal_axes_counts_in_full():
    normal, new = patches(40, width=300), patches(1, seed=1, width=300)
    normal.dense(KEY)[..., 100:] = 0
    new.dense(KEY)[...] = normal.dense(KEY)[:1]
    new.dense(KEY)[0, 1, 1, 100:] = 1
    heatmap = PatchCore(bank="coreset", by_place=False).fit(Reference.of(normal)).heatmap(new)
    assert float(heatmap[0, 1, 1]) == pytest.approx(200**0.5, rel=1e-3)


def test_the_patches_in_memory_do_not_grow_with_the_rows():
    sizes = {len(bank._drawn(Reference.of(patches(rows)), KEY, 128)[0]) for rows in (100, 3000)}
    assert sizes == {128}


@pytest.mark.parametrize("kind", MODELS)
def test_a_defect_that_the_crop_cuts_off_is_found_in_its_place(kind):
    spots = [(0.94, 0.2), (0.3, 0.95)]
    fitted = guard(kind, "patchcore")
    verdict = fitted([part(100, spot=spot) for spot in spots])
    assert verdict.unknown.all() and (verdict.score > fitted.fitted.threshold.scores.max()).all()
    assert min(verdict.heatmap.shape[1:]) >= 8
    for heatmap, spot in zip(verdict.heatmap, spots, strict=True):
        assert peak(heatmap) == pytest.approx(spot, abs=0.2)


def test_class_and_register_tokens_are_dropped():
    fitted, pixels = guard("timm-vit", "patchcore"), torch.randn(2, 3, 64, 64)
    (need,) = fitted.detector.needs(fitted.model)
    found = fitted.model(fitted.model.modality.prepare(pixels)[0], [need]).dense(need.key)
    expected = model("timm-vit").forward_intermediates(pixels, 1, intermediates_only=True)[0]
    expected = F.normalize(expected, dim=1)
    around = F.avg_pool2d(expected, 3, 1, 1, count_include_pad=False)
    expected = (expected - 0.3 * around).permute(0, 2, 3, 1)
    torch.testing.assert_close(found.float(), expected, atol=1e-3, rtol=0)


def test_a_classifier_keeps_its_own_logits():
    pictures = parts(3, first=100, size=(200, 96))
    expected = model("torchvision-resnet")(torch.stack([*map(CROPPING, pictures)]))
    found = guard("torchvision-resnet", "patchcore")(pictures).logits
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_named_layers_are_read():
    fitted = guard("plain", "patchcore(layers=convs.0)")
    assert fitted(parts(1)).heatmap.shape == (1, 32, 32)
    with pytest.raises(sg.UnsoundError, match="neither a feature map"):
        guard("torchvision-resnet", PatchCore(layers="fc"))


def test_tensors_are_taken_as_they_are():
    fitted = sg.Guard(image_model(), detector="patchcore", false_alarms=0.2).fit(images(40)[0])
    pixels = images(2, seed=1)[0]
    pixels[:, :, 12:14, 2:4] = 30
    assert peak(fitted(pixels).heatmap[0]) == pytest.approx((3 / 16, 13 / 16), abs=0.15)


def test_vectors_are_refused():
    features, _, head = blobs(100)
    with pytest.raises(sg.UnsoundError, match="patchcore works on images"):
        sg.Guard(head, detector="patchcore").fit(features)


def test_a_single_layer_loses_a_share_of_each_patchs_surroundings():
    output = torch.randn(2, 6, 4, 4, generator=generator(0))
    unit = F.normalize(output, dim=1)
    found = Patches(("a",)).pool(output, Inputs((torch.zeros(2, 3, 32, 32),)))
    for y, x in (0, 0), (1, 2), (3, 1):
        around = unit[:, :, max(0, y - 1) : y + 2, max(0, x - 1) : x + 2].mean((2, 3))
        torch.testing.assert_close(found[:, y, x], unit[:, :, y, x] - 0.3 * around)
