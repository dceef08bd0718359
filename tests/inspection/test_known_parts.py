"""A part that the guard has been told of excuses no defect that it did not have."""

import onnxruntime
import pytest
import torch
import transformers as hf
from striped_parts import CROPPING, model, part, parts
from torch import nn

import shiftguard as sg

MARK = (0.5, 0.5)


def unfitted(classifier=True, **options):
    torch.manual_seed(0)
    module = nn.Sequential(model(), nn.Linear(16, 1000)) if classifier else model()
    return sg.Guard(module, preprocess=CROPPING, **{"false_alarms": 0.1, **options})


def chipped(image, corner=0):
    """The crop does not show the corner 0."""
    image = image.copy()
    image.paste("black", (corner, corner, corner + 6, corner + 6))
    return image


@pytest.mark.parametrize("detector", ["auto", "patchcore"])
@pytest.mark.parametrize("classifier", [True, False])
def test_a_harmless_mark_excuses_no_defect_beside_it(classifier, detector, tmp_path):
    marked = part(100, spot=MARK)
    fitted = unfitted(classifier, detector=detector).fit(parts(60))
    rows = [marked, marked.point(lambda x: x + 1), chipped(marked), chipped(marked, 20)]
    assert fitted(rows).unknown.all()
    fitted.update([marked]).update(parts(2, 200)).save(tmp_path)
    loaded = sg.load(tmp_path, fitted.model.module, preprocess=CROPPING)
    assert loaded(rows).unknown.tolist() == [False, False, True, True]
    assert loaded.calibrate(parts(60, 300))(rows).unknown.tolist() == [False, False, True, True]


def test_a_new_kind_is_excused_where_it_differs():
    fitted = unfitted().fit(parts(60)).update(parts(40, 100, spot=MARK))
    new = parts(20, 200, spot=MARK)
    assert fitted(new).unknown.float().mean() < 0.5
    assert fitted([*map(chipped, new)]).unknown.all()


def test_a_confirmed_defect_does_not_condemn_the_part_without_it():
    fitted = unfitted().fit(parts(60))
    good = min(parts(5, 100), key=lambda x: float(fitted([x]).score))
    fitted.update(outliers=[chipped(good), *map(chipped, parts(10, 200))])
    verdict = fitted([good, chipped(good)])
    assert verdict.score[0] < fitted.fitted.lessons.outliers.end[0] / 2 < verdict.score[1]


def test_a_frequent_image_excuses_no_defect_beyond_the_crop():
    often = part(100, spot=MARK)
    fitted = unfitted().fit(parts(60) + [often] * 20)
    assert fitted.fitted.rows.frequent == 1
    assert fitted([often, chipped(often)]).unknown.tolist() == [False, True]
    fitted.calibrate(parts(60, 200) + [often] * 20).update(outliers=[part(400).rotate(90)])
    assert fitted([often, chipped(often)]).unknown.tolist() == [False, True]


def test_the_exported_graph_excuses_no_more(tmp_path):
    often, marked = part(100, spot=(0.3, 0.6)), part(101, spot=MARK)
    fitted = unfitted().fit(parts(60) + [often] * 20).update([marked])
    fitted.export(tmp_path / "guard.onnx")
    inputs = fitted.model.modality.prepare([often, marked, chipped(often), chipped(marked)])[0]
    feed = {"input": inputs.main.numpy(), "tiles": inputs.tiles.numpy()}
    unknown = onnxruntime.InferenceSession(tmp_path / "guard.onnx").run(["unknown"], feed)[0]
    assert unknown.tolist() == [False, False, True, True]


def test_defective_parts_that_set_the_threshold_are_named():
    bad = [part(100 + at, spot=(at / 9, 0.5)) for at in range(1, 9)]
    with pytest.warns(UserWarning, match=r"far odder than the rest.*pass: 6\d, 6\d"):
        unfitted().fit(parts(60) + bad, train=parts(30, 200))


def test_dinov3_is_run_from_its_pixels():
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    module = hf.DINOv3ViTModel(hf.DINOv3ViTConfig(patch_size=8, num_register_tokens=4, **sizes))
    fitted = sg.Guard(module.eval(), preprocess=CROPPING, false_alarms=0.2).fit(parts(32))
    heatmap = fitted([part(100, spot=(0.95, 0.05))]).heatmap[0]
    assert heatmap.shape == (8, 8) and heatmap.argmax() == 7
