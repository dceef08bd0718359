"""Heatmaps in saved guards, files, reports, the server and ONNX."""

import base64
import io
import json
import re
import sys

import numpy as np
import onnxruntime
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from starlette.testclient import TestClient
from striped_parts import CROPPING, guard, model, part, parts, peak

import shiftguard as sg
from shiftguard import serving
from shiftguard.cli import main

from helpers import assert_same_verdicts

LONG, SPOT = (192, 96), (0.95, 0.25)


def inspector():
    return model(), CROPPING


def own_function(image):
    return CROPPING(image)


@pytest.mark.parametrize("preprocess", [CROPPING, own_function])
def test_a_loaded_guard_sees_the_whole_image(preprocess, tmp_path):
    fitted, new = guard(size=LONG, preprocess=preprocess), parts(2, 100, size=LONG, spot=SPOT)
    fitted.save(tmp_path / "guard")
    loaded = sg.load(tmp_path / "guard", model(), preprocess=preprocess)
    assert_same_verdicts(fitted(new), loaded(new), tolerance=1e-6)
    torch.testing.assert_close(loaded(new).heatmap, fitted(new).heatmap)


def test_heatmaps_outlast_an_encoder_outliers_and_an_update():
    fitted = sg.Guard(
        model(), detector="patchcore", encoder=model("timm-vit"), preprocess=CROPPING,
        false_alarms=0.2,
    )  # fmt: skip
    fitted.fit(parts(32), outliers=parts(6, 50, spot=(0.5, 0.5)))
    fitted.update(parts(3, 60), outliers=parts(3, 70, spot=(0.2, 0.2))).calibrate(parts(20, 80))
    assert peak(fitted([part(100, spot=SPOT)]).heatmap[0]) == pytest.approx(SPOT, abs=0.1)


def test_compare_ranks_it():
    ranking = sg.compare(
        model(), parts(48), parts(10, 100, spot=SPOT), detectors=["patchcore", "auto"],
        preprocess=CROPPING, false_alarms=0.2,
    )  # fmt: skip
    assert [x.metrics["auroc"].value for x in ranking.standings] == [1, 1]


def test_the_report_draws_the_heat_where_the_defect_is():
    dark = part(100, LONG)
    dark.paste("black", (174, 16, 186, 28))
    page = guard(size=LONG).review([dark]).to_html()
    encoded = re.search(r'class="flagged">.*?base64,([^"]+)', page, re.S)[1]
    pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(encoded)))).astype(float)
    redness = pixels[..., 0] - pixels[..., 2]
    assert redness.max() > 60 and redness[:, :96].max() < 10
    assert peak(redness) == pytest.approx(SPOT, abs=0.1)


def test_the_command_line_writes_heatmaps_only_on_request(tmp_path, monkeypatch):
    def run(line):
        monkeypatch.setattr(sys, "argv", ["shiftguard", *line.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        assert not stop.value.code

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setitem(sys.modules, "mine", sys.modules[__name__])
    for folder, rows in ("good", parts(32, size=LONG)), ("new", [part(100, LONG, SPOT)]):
        (tmp_path / folder).mkdir()
        for number, image in enumerate(rows):
            image.save(tmp_path / folder / f"{number}.png")
    (tmp_path / "new" / "broken.png").write_bytes(b"no image")
    run("fit mine:inspector good -o guard --false-alarms 0.2")
    run("check guard new --model mine:inspector -o plain.csv --report page.html")
    assert "heatmap" not in (tmp_path / "plain.csv").read_text()
    for name in "maps.parquet", "maps.jsonl":
        run(f"check guard new --model mine:inspector -o {name} --heatmap")
    lines = (tmp_path / "maps.jsonl").read_text().splitlines()
    for row in pq.read_table("maps.parquet").to_pylist()[0], json.loads(lines[0]):
        assert row["unknown"] and peak(np.array(row["heatmap"])) == pytest.approx(SPOT, abs=0.1)


def test_the_server_sends_heatmaps_only_on_request():
    part(100, spot=SPOT).save(file := io.BytesIO(), "png")
    body = {"images": [base64.b64encode(x).decode() for x in (file.getvalue(), b"no image")]}
    with TestClient(
        serving.create_app(guard()), "http://127.0.0.1", client=("127.0.0.1", 1)
    ) as app:
        assert "heatmap" not in app.post("/check", json=body).json()["verdicts"][0]
        found, broken = app.post("/check?heatmap=true", json=body).json()["verdicts"]
    assert peak(np.array(found["heatmap"])) == pytest.approx(SPOT, abs=0.1)
    assert broken["heatmap"][0][0] is None


@pytest.mark.parametrize(
    ("kind", "detector", "size"),
    [("plain", "auto", (96, 96)), ("plain", "patchcore", LONG), ("timm-vit", "ap-ood", LONG)],
)
def test_an_onnx_file_is_enough_to_inspect_with(kind, detector, size, tmp_path):
    fitted, picture = guard(kind, detector, size), part(100, size, SPOT)
    fitted.export(tmp_path / "guard.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "guard.onnx")
    told = {k: json.loads(x) for k, x in session.get_modelmeta().custom_metadata_map.items()}
    recipe, whole = told["preprocessing"], told["whole_image"]
    assert recipe["crop"] is None and recipe["resize"] == [whole["height"], whole["width"]]

    def tiles(down, across):
        resized = picture.resize((64 * across, 64 * down), Image.Resampling.BICUBIC)
        pixels = (np.asarray(resized) / 255 - recipe["mean"]) / recipe["std"]
        return pixels.reshape(1, down, 64, across, 64, 3).transpose(0, 1, 3, 5, 2, 4).astype("f")

    feed = {"input": tiles(1, 1)[:, 0, 0]}
    feed |= {"tiles": tiles(*whole["tiles"])} if whole["tiles"] else {}
    (score, heatmap), expected = session.run(["score", "heatmap"], feed), fitted([picture])
    torch.testing.assert_close(torch.tensor(score), expected.score, rtol=1e-2, atol=1e-3)
    torch.testing.assert_close(torch.tensor(heatmap), expected.heatmap, rtol=1e-2, atol=1e-3)
