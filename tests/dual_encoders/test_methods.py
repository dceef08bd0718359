"""Detectors, adapters and the commands, on a zero-shot classifier."""

import json
import sys

import numpy as np
import onnxruntime
import pandas
import pytest
import torch
from deployment.test_server import encoded, png, served
from dual_encoders.towers import (
    NAMES,
    PROMPT,
    dual_encoder,
    image_processor,
    own_output,
    pictures,
    saved,
)
from pytorch_ood.detector import MCM
from torch.nn import functional as F

import shiftguard as sg
from shiftguard.cli import main
from shiftguard.core import Reference, Signals
from shiftguard.core.concepts import ConceptHead
from shiftguard.core.stats.ranks import auroc

from helpers import as_picture, generator, images, tokenizer

NEGATIVES = ["goat", "blue horse", "mouse"]
NORMAL, NEW = images(80)[0], images(16, seed=1)[0]
# They need non-negative features, BatchNorm, or a text generator.
UNSOUND = {"ash", "scale", "dice", "adascale", "gaia", "perplexity", "entropy"}
UNSOUND |= {"norm-stats", "covariance", "note"}


def guard_of(kind="CLIP", **options):
    named = {"classes": NAMES, "prompts": PROMPT, "preprocess": tokenizer()}
    return sg.Guard(dual_encoder(kind), **named, **options, false_alarms=0.2, batch_size=8)


@pytest.mark.parametrize("kind", ["CLIP", "Siglip"])
@pytest.mark.parametrize(
    ("role", "name"),
    [("detector", x) for x in sg.detectors.names()] + [("adapter", x) for x in sg.adapters.names()],
)
def test_every_method_with_a_head_works(role, name, kind):
    guard = guard_of(kind, **{"detector": "mcm", role: name})
    if name in UNSOUND or (name, kind) == ("foa", "Siglip"):  # which has no class token
        with pytest.raises(sg.UnsoundError, match=name.split("-")[0]):
            guard.fit(NORMAL)(NEW)
        return
    verdict = guard.fit(NORMAL)(NEW)
    assert not any(verdict.error) and verdict.logits.shape == (16, 4)
    assert len(verdict.score.unique()) > 8


@pytest.mark.parametrize("name", ["vim", "nnguide"])
def test_siglips_bias_changes_no_ranking(name):
    def scores(bias):
        model = dual_encoder("Siglip")
        model.logit_bias.data.fill_(bias)
        guard = sg.Guard(model, classes=NAMES, preprocess=tokenizer(), detector=name)
        found = guard.fit(images(100)[0])(NEW).score
        return found - found.mean()

    torch.testing.assert_close(scores(-30.0), scores(0.0), rtol=1e-3, atol=1e-3)


def embeddings(kind, names):
    shown = pictures(16, seed=1)
    pixels = image_processor()(shown, return_tensors="pt").pixel_values
    return pixels, own_output(kind, [PROMPT.format(x) for x in names], shown)


@pytest.mark.parametrize("kind", ["CLIP", "Siglip"])
@pytest.mark.parametrize("temperature", [None, 0.1])
def test_mcm_equals_pytorch_oods(kind, temperature):
    pixels, own = embeddings(kind, NAMES)
    expected = MCM(None, own.text_embeds, temperature or 1).predict_features(own.image_embeds)
    guard = guard_of(kind, detector=sg.detectors.MCM(temperature)).fit(NORMAL)
    torch.testing.assert_close(-(-guard(pixels).score).sigmoid(), expected)


@pytest.mark.parametrize("kind", ["CLIP", "Siglip"])
def test_with_negatives_it_is_the_share_of_the_softmax_that_they_take(kind):
    pixels, own = embeddings(kind, NAMES + NEGATIVES)
    guard = guard_of(kind, detector="mcm", negatives=NEGATIVES).fit(NORMAL)
    verdict, shares = guard(pixels), own.logits_per_image.softmax(1)
    torch.testing.assert_close(verdict.score.sigmoid(), shares[:, 4:].sum(1))
    assert (shares.argmax(1) >= 4).any() and guard.classes == NAMES
    assert torch.equal(verdict.label, shares[:, :4].argmax(1))


def concept_data(names_fit, negatives=False):
    """Rows of six classes and of two others, in which much varies that is no class."""
    random = generator(0)
    centres = F.normalize(torch.randn(8, 64, generator=random))
    labels = torch.arange(800) % 8
    content = centres[labels] + 0.2 * torch.randn(800, 64, generator=random)
    style = torch.randn(800, 64, generator=random) * torch.rand(800, 1, generator=random) / 8
    features = F.normalize(torch.cat([content, style], 1))
    names = 30 * (centres if names_fit else F.normalize(torch.randn(8, 64, generator=random)))
    names = F.pad(names, (0, 64))
    head = ConceptHead(
        names[:6], torch.full((6,), -9.0), negatives=names[6:] if negatives else None
    )
    rows, known, early = Signals(features, head(features)), labels < 6, torch.arange(800) < 240
    data = Reference.of(rows[known & early], labels[known & early], head)

    def found(name):
        detector = sg.detectors.registry.create(name).fit(data)
        return float(auroc(detector.score(rows[known & ~early]), detector.score(rows[~known])))

    return found


def test_auto_follows_the_names_as_far_as_they_fit():
    fitting, unfitting, warned = concept_data(True), concept_data(False), concept_data(True, True)
    assert fitting("auto") >= fitting("mcm") > fitting("mahalanobis++")
    assert unfitting("auto") > unfitting("mcm") + 0.2
    assert 1 - warned("auto") < (1 - fitting("auto")) / 2


@pytest.mark.parametrize(("kind", "detector"), [("CLIP", "mcm"), ("Siglip", "auto")])
def test_it_exports_and_is_served(kind, detector, tmp_path):
    folder = saved(tmp_path / "model", kind)
    guard = sg.Guard(folder, classes=NAMES, negatives=NEGATIVES, detector=detector)
    guard.fit(pictures(100)).save(tmp_path / "guard")
    guard, shown = sg.load(tmp_path / "guard"), pictures(7, seed=1)
    guard.export(tmp_path / "guard.onnx")
    session, verdict = onnxruntime.InferenceSession(tmp_path / "guard.onnx"), guard(shown)
    feed = {"pixel_values": image_processor()(shown, return_tensors="pt").pixel_values.numpy()}
    for name in ("logits", "score"):
        found = session.run([name], feed)[0]
        np.testing.assert_allclose(found, getattr(verdict, name), rtol=2e-3, atol=2e-3)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == NAMES
    with served(guard) as client:
        answer = client.post("/check", json=encoded(map(png, shown))).json()
    assert [row["label_name"] for row in answer["verdicts"]] == verdict.label_name


def test_a_model_of_any_resolution_is_refused_by_export(tmp_path):
    guard = sg.Guard(saved(tmp_path, "Siglip2"), classes=NAMES).fit(pictures(100))
    with pytest.raises(sg.UnsoundError, match="fixed resolution"):
        guard.export(tmp_path / "guard.onnx")


def test_the_commands(tmp_path, monkeypatch, capsys):
    def run(*words):
        monkeypatch.setattr(sys, "argv", ["shiftguard", *words])
        with pytest.raises(SystemExit) as stop:
            main()
        assert stop.value.code == 0
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    prompts, shown = [PROMPT, "gamma, {}"], pictures(160)
    folder = saved(tmp_path / "model", "Siglip")
    answers = sg.Guard(folder, classes=NAMES, prompts=prompts, detector=None)(shown).label_name
    odd = [as_picture(-3 * x) for x in NEW]
    places = [f"normal/{x.replace(' ', '_')}" for x in answers] + ["odd"] * len(odd)
    for at, (picture, place) in enumerate(zip(shown + odd, places, strict=True)):
        (tmp_path / place).mkdir(parents=True, exist_ok=True)
        picture.save(f"{place}/{at:03}.png")
    (tmp_path / "negatives.txt").write_text("\n".join(NEGATIVES))
    named = ["model", "normal", "--classes", ",".join(NAMES), *(f"--prompt={x}" for x in prompts)]
    output = run("fit", *named, "--negatives", "negatives.txt", "-o", "guard")
    assert "zero-shot, 4 classes" in output and "100" in output and "--encoder" not in output
    expected = sg.Guard(folder, classes=NAMES, prompts=prompts, negatives=NEGATIVES).fit("normal")
    torch.testing.assert_close(sg.load("guard")("odd").score, expected("odd").score)
    run("check", "guard", "normal", "--report", "report.html")
    assert answers[0] in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "mcm" in run("compare", *named, "--unknown", "odd", "--negatives", "goat,mouse")
    run("stress", *named, "--adapters=neo", "--shifted=normal", "--rows=32", "-o", "stress.csv")
    assert set(pandas.read_csv("stress.csv").query("adapter == 'none'").accuracy) == {1}
