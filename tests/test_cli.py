import csv
import json
import re
import subprocess
import sys

import numpy as np
import pandas
import pytest
from PIL import Image

from shiftguard.cli import main

from helpers import (
    FOREIGN,
    image_folder,
    image_model,
    picture_transform,
    text_model,
    texts,
    tokenizer,
)


def own_model():
    return image_model(), picture_transform()


@pytest.fixture
def shiftguard(monkeypatch, capsys, tmp_path):
    """Runs a command line, and returns its exit status and output."""

    def run(line):
        monkeypatch.setattr(sys, "argv", ["shiftguard", *line.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setitem(sys.modules, "mine", sys.modules[__name__])
    return run


@pytest.fixture
def text_guard(shiftguard, tmp_path):
    text_model("encoder").save_pretrained("model"), tokenizer().save_pretrained("model")
    pandas.DataFrame(dict(zip(("body", "topic"), texts(200), strict=True))).to_csv("normal.csv")
    status, output = shiftguard(
        "fit model normal.csv -o g --input-column body --label-column topic"
    )
    assert status == 0 and "a probe, 4 classes" in output
    (tmp_path / "new.txt").write_text(f"cat dog fish\n=1+1\n[red]{' '.join(FOREIGN)}\x1b[2J\n")


def test_help_does_not_import_torch():
    code = "import sys, shiftguard.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_demo_flags_unseen_digits_and_wins_back_accuracy(shiftguard, tmp_path):
    status, output = shiftguard("demo -o out")
    known, unknown, clear, foggy, adapted = map(float, re.findall(r"(\d+\.\d)% *\n", output)[:5])
    assert status == 0 and known < 7 and unknown > 50 and clear > adapted > foggy + 10
    assert (tmp_path / "out/guard/guard.json").exists()
    assert "already in use" in shiftguard("demo -o out")[0]


def test_fit_check_and_compare_with_a_module_of_ones_own(shiftguard, tmp_path):
    image_folder(tmp_path / "normal", 100), image_folder(tmp_path / "new", 9, seed=1)
    (tmp_path / "new/broken.jpg").write_text("")
    assert shiftguard("fit mine:own_model normal -o g --detector fdbd")[0] == 0
    assert "--model" in shiftguard("check g new")[0]
    status, output = shiftguard("check g new -o v.csv --model mine:own_model")
    verdicts = pandas.read_csv("v.csv")
    assert status == 0 and "broken.jpg" in output
    assert verdicts["error"].notna().tolist() == [False] * 9 + [True] and verdicts["unknown"][9]
    line = "compare mine:own_model normal --unknown new --detector knn --detector msp -o c.json"
    assert "ranks first" in shiftguard(line)[1]
    assert {row["detector"] for row in json.loads((tmp_path / "c.json").read_text())} == {
        "knn",
        "msp",
    }


@pytest.mark.usefixtures("text_guard")
def test_verdict_files_agree_and_text_stays_text(shiftguard, tmp_path):
    for name in ("v.csv", "v.jsonl", "v.parquet"):
        status, output = shiftguard(f"check g new.txt -o {name}")
        assert status == 0 and "\x1b" not in output
    parquet, lines = pandas.read_parquet("v.parquet"), pandas.read_json("v.jsonl", lines=True)
    for other in (lines, pandas.read_csv("v.csv")):
        assert other["score"].tolist() == pytest.approx(parquet["score"].tolist())
    assert lines["text"][1] == "=1+1"
    with (tmp_path / "v.csv").open(newline="") as file:
        assert list(csv.DictReader(file))[1]["text"] == "'=1+1"


@pytest.mark.usefixtures("text_guard")
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("check g normal.csv -o normal.csv", "also an input"),
        ("check g new.txt -o v.xlsx", "must end in"),
        ("check g missing.csv -o normal.csv", "no file or folder"),
        ("check model new.txt", "not a saved guard"),
        ("fit model normal.csv -o model", "holds other files"),
        ("fit nowhere:model normal.csv -o h", "Cannot import"),
    ],
)
def test_mistakes_get_one_line_and_lose_nothing(shiftguard, tmp_path, line, message):
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    status, _ = shiftguard(line)
    assert message in status and "\n" not in status
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize("stated", ["", "--value-range 0,4095"])
def test_12_bit_files_and_class_names(shiftguard, tmp_path, stated):
    for path in image_folder(tmp_path / "plain", 100).glob("*/*.png"):
        grey = Image.open(path).convert("L")
        grey.save(path)
        (tmp_path / "deep").mkdir(exist_ok=True)
        Image.fromarray(np.asarray(grey).astype(np.uint16) * 16).save(f"deep/{path.name}")
    status, output = shiftguard(f"fit mine:own_model deep -o g --classes a,b,c,d {stated}")
    assert status == 0 and "0 to 4095" in output
    tables = []
    for name in ("plain", "deep"):
        assert shiftguard(f"check g {name} --model mine:own_model -o {name}.csv")[0] == 0
        tables.append(pandas.read_csv(f"{name}.csv").sort_values("score"))
    assert np.allclose(tables[0].score, tables[1].score, rtol=1e-4, atol=1e-4)
    assert set(tables[1].label_name) <= set("abcd")
