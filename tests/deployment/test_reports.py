"""Reports: their figures, their size, and how a browser lays them out."""

import base64
import io
import json
import re
import shutil
import subprocess
from dataclasses import replace
from html import escape
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

import shiftguard as sg
from shiftguard.cli import app, options
from shiftguard.data import open_data
from shiftguard.guard.review.gallery import examples
from shiftguard.guard.review.tally import Outlier
from shiftguard.guard.review.timeline import ScoreSample, Timeline
from shiftguard.modalities import Texts
from shiftguard.report import CheckReport, comparison_page, stress_page

from helpers import Setting, as_picture, blobs, image_folder, image_model, images, picture_transform

MARKUP = "\"'><img src=x onerror=alert(1)><script>{{ 7*7 }}&amp;"


class Page(HTMLParser):
    """Parsing it checks that it is self-contained, and that no text has become markup."""

    def __init__(self, html):
        super().__init__()
        self.html, self.text, self.pictures = html, "", []
        self.feed(html.encode().decode())
        self.answer = re.search("<h1>(.*?)</h1>", html, re.S)[1]
        assert not re.search(r"url\(|@import|\bnan\b|\binf\b", re.sub('src="[^"]*"', "", html))

    def handle_starttag(self, tag, attributes):
        assert tag not in ("script", "link", "iframe", "a")
        for name, value in attributes:
            assert not name.startswith("on") and name != "href"
            if name == "src":
                assert value.startswith("data:image/")
                self.pictures.append(Image.open(io.BytesIO(base64.b64decode(value.split(",")[1]))))

    def handle_data(self, data):
        self.text += data


def checked(guard, data):
    report = CheckReport(guard, data)
    for verdict in guard.stream(data):
        report.add(verdict)
    return Page(report.html())


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    """Every name that a user can choose is markup."""
    folder = image_folder(tmp_path_factory.mktemp("report") / MARKUP, 60, seed=1)
    as_picture(torch.full((3, 16, 16), 4.0)).save(folder / f"{MARKUP}.png")
    (folder / f"{MARKUP}\udcff.jpg").write_text("no image")
    classes = [f"{MARKUP} {number} " + "long " * 50 for number in range(4)]
    data, labels = images(300)
    guard = sg.Guard(image_model(), preprocess=picture_transform(), classes=classes).fit(data)

    setting = Setting("classifier")
    reader = sg.Guard(setting.model(), **setting.options()).fit(setting.data(100))
    unknown = {MARKUP: 3 * images(50, seed=2)[0], "noise": torch.randn(50, 3, 16, 16)}
    compared = sg.compare(image_model(), (data, labels), unknown=unknown)
    stressed = sg.stress(
        image_model(),
        (data, labels),
        adapters={MARKUP: "neo", "norm-stats": "norm-stats", "lame": "lame"},
        shifted={MARKUP: lambda x: 0.3 * x + 1, "dim": lambda x: 0.5 * x},
        streams=["single", "continual", "one-class", "batch-of-one"],
        diagnostics=True,
        rows=48,
        batch_size=16,
    )
    return {
        "images": (checked(guard, folder), guard(folder)),
        "texts": (checked(reader, [MARKUP, "alpha " * 5000, "x" * 900, "\ud800", "cat"]), None),
        "compare": (Page(comparison_page(replace(compared, model=MARKUP))), compared),
        "stress": (Page(stress_page(stressed)), stressed),
    }


def test_names_and_texts_stay_text(pages):
    for page, _ in pages.values():
        assert MARKUP in page.text and len(page.html) < 200_000


def test_check_shows_the_most_unknown_image_first(pages):
    page, verdict = pages["images"]
    assert page.answer.startswith(f"{int(verdict.unknown.sum())} of 62 inputs are unknown")
    first = verdict.source[verdict.score.nan_to_num(posinf=-1e9).argmax()]
    assert np.array_equal(page.pictures[0], Image.open(first))
    assert len(page.pictures) == verdict.unknown.sum() - 1


def test_compare_lists_every_detector_in_order(pages):
    page, result = pages["compare"]
    assert page.answer == result.answer()
    assert re.findall(r"<tr>\s+<th>([^<]+)</th>\s+<td", page.html) == [
        standing.detector for standing in result.standings
    ]
    assert "None of these" in comparison_page(replace(result, standings=[]))


def test_stress_shows_each_gain_and_each_refusal(pages):
    page, result = pages["stress"]
    assert f"to {result.mean('none'):.1%}" in page.answer
    for stream in ("single", "one-class"):
        table = page.html.partition(f"<th>{stream.capitalize()} stream")[2]
        row = re.search("<th>norm-stats</th>(.*?)</tr>", table, re.S)[1]
        shown = [float(x.replace("−", "-")) for x in re.findall(">([^<]+)</td>", row)]
        gains = [
            100 * (result.mean("norm-stats", stream, x) - result.mean("none", stream, x))
            for x in (*result.shifts, None)
        ]
        assert shown == pytest.approx(gains, abs=0.051)
    assert result.refused and all(x.reason in page.text for x in result.refused)


@pytest.mark.parametrize("options", [{"shifts": [], "shifted": {}}, {"clean": False}])
def test_stress_without_shifts_or_without_clean_data(options):
    options = {"shifted": {"dim": lambda x: x / 2}} | options
    page = Page(stress_page(sg.stress(image_model(), images(20), adapters=[], **options)))
    assert page.answer.startswith("Accuracy")


def test_a_heavy_token_of_a_long_text_is_shown_and_marked():
    text = "plain " * 1000 + "strange <word>" + " plain" * 1000
    tokens = [
        {"text": "<word>", "start": 6008, "end": 6014, "weight": 0.6},
        {"text": "plain", "start": 0, "end": 5, "weight": 0.25},
        {"text": "strange", "start": 6000, "end": 6007, "weight": 0.15},
    ]
    (example,) = examples(
        [Outlier(1, 0, "0", text, None, 0, True, tokens)], open_data([text], "text"), Texts()
    )
    assert [x for x in example.spans if x.weight] == [("strange", 0.25), ("<word>", 1)]
    shown = "".join(piece.text for piece in example.spans)
    assert shown[0] == shown[-1] == "…" and shown[1:-1] in text


def test_unusual_guards_and_streams():
    features, _, head = blobs(200)
    guard = sg.Guard(head).fit(features)
    assert checked(guard, features[:1]).answer.endswith("unknown.")
    assert checked(guard, features[:3] * torch.nan).answer.startswith("3 of 3")
    assert "drifted" in checked(guard, features * 1e6).answer
    assert "before this data" in checked(guard, features[:9] * 1e6).text
    assert "labelled 200" in checked(sg.Guard(head, detector=None, adapter="neo"), features).answer
    head.weight.zero_()
    assert "Threshold" in checked(sg.Guard(head, detector="msp").fit(features), features).text


def test_the_commands_write_reports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        options,
        "model_arguments",
        lambda _: {"model": image_model(), "preprocess": picture_transform()},
    )
    image_folder(tmp_path / "normal", 200), image_folder(tmp_path / "new", 20, seed=1)

    def run(command):
        return CliRunner().invoke(app, command.split(), catch_exceptions=False)

    run("fit model normal -o guard")
    for command, answer in {
        "check guard new": "of 20 inputs",
        "compare model normal --unknown new --detector msp": "msp ranks first",
        "stress model new --shifted new --adapters neo": "Shift takes accuracy",
    }.items():
        run(f"{command} --report page.html")
        assert answer in Page((tmp_path / "page.html").read_text(encoding="utf-8")).answer
        with pytest.raises(sg.ShiftguardError, match="must end in"):
            run(f"{command} --report guard/guard.json")


def test_a_million_rows_make_a_small_page():
    features, _, head = blobs(1200)
    guard = sg.Guard(head).fit(features[:200])
    report, verdict = CheckReport(guard, features[200:]), guard(features[200:])
    for _ in range(1000):
        report.add(verdict)
    page = Page(report.html())
    assert "of 1,000,000 inputs" in page.answer and len(page.html) < 100_000


@pytest.mark.parametrize("rows", [1, 16, 1537, 200_000])
def test_the_timeline_and_the_sample_against_all_rows(rows):
    random = np.random.default_rng(rows)
    flags, scores = random.random(rows) < np.linspace(0, 1, rows), np.arange(float(rows))
    timeline, sample = Timeline(), ScoreSample()
    for number, some in enumerate(np.array_split(np.arange(rows), 1 + rows // 77)):
        timeline.add(flags[some], 1.0 if number == 7 else random.random() / 2)
        sample.add(scores[some])
    edges, shares = timeline.flagged_shares()
    assert shares == pytest.approx([x.mean() for x in np.split(flags, edges[1:-1])])
    assert len(shares) <= 96 and len(timeline.evidence) < 800 and len(sample.values) <= 50_000
    assert rows < 1000 or max(timeline.evidence.values()) == 1
    assert sample.values.mean() == pytest.approx(scores.mean(), rel=0.02)


MEASURE = """<script>onload = () => document.body.textContent = JSON.stringify(
  [...document.querySelectorAll("iframe")].map(({contentDocument: page}) => ({
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    scripts: page.scripts.length,
    broken: [...page.images].filter(image => !image.naturalWidth).length,
    drawn: [...page.querySelectorAll("svg")].map(chart => {
      const box = chart.getBBox(), frame = chart.viewBox.baseVal;
      return box.width > 0 && box.x > -2 && box.x + box.width < frame.width + 2;
    }),
  })))</script>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_pages_fit_a_phone_and_a_desktop_in_chromium(pages, tmp_path):
    frames = [
        f'<iframe width="{width}" srcdoc="{escape(page.html)}"></iframe>'
        for page, _ in pages.values()
        for width in (375, 1200)
    ]
    (path := tmp_path / "all.html").write_text("<meta charset=utf-8>" + MEASURE + "".join(frames))
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    options = ["--headless", "--no-sandbox", f"--user-data-dir={tmp_path}/profile", "--dump-dom"]
    command = ["chromium", *options, *offline, path.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    layouts = json.loads(re.search("<body>(.*)</body>", dom, re.S)[1])
    assert len(layouts) == len(frames)
    for layout in layouts:
        drawn = layout.pop("drawn")
        assert len(drawn) >= 2 and all(drawn)
        assert layout == {"overflow": 0, "scripts": 0, "broken": 0}
