"""Methods of a user's own: found by name, and saved whole or not at all."""

import json
import os
import subprocess
import sys

import pytest
import torch
from sklearn.decomposition import PCA
from torch import Tensor

import shiftguard as sg
from shiftguard.guard import guard as _  # noqa: F401  (or its parts would be forgotten below)
from shiftguard.parts import Part, fitted

from helpers import assert_same_verdicts, blobs, image_folder, image_model, picture_transform

FEATURES, LABELS, HEAD = blobs(200)
PLUGIN = """
import torch
import shiftguard as sg

class Length(sg.detectors.Detector):
    name = "length"

    def forward(self, signals):
        return signals.features.norm(dim=1)

def model():
    return torch.load("model.pt", weights_only=False)
"""


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(Part, "kinds", Part.kinds.copy())


def test_the_command_line_finds_a_method_by_its_entry_point(tmp_path):
    plugin, model = PLUGIN.split("def model")
    (tmp_path / "lengths.py").write_text(plugin)
    (tmp_path / "own.py").write_text(f"import torch\ndef model{model}")
    (info := tmp_path / "lengths-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: lengths\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[shiftguard.detectors]\nlength = lengths:Length\n")
    torch.save((image_model(), picture_transform()), tmp_path / "model.pt")
    image_folder(tmp_path / "normal", 100)
    for line in ("fit own:model normal -o g --detector length", "check g normal --model own:model"):
        command = [sys.executable, "-m", "shiftguard", *line.split()]
        done = subprocess.run(command, cwd=tmp_path, env=os.environ, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    assert "of 100 inputs are unknown" in done.stdout


def test_a_built_in_name_cannot_be_taken():
    with pytest.raises(sg.ShiftguardError, match="name of its own"):

        class Mine(sg.detectors.Detector):
            name = "knn"

    assert type(sg.Guard(HEAD, detector="knn").detector) is sg.detectors.KNN


class Length(sg.detectors.Detector):
    def __post_init__(self):
        self.mean, self.seen, self.pca, self.power = None, [], PCA(2), 2

    def forward(self, signals):
        return signals.features.norm(self.power, dim=1)


FORGETFUL = {
    "new": lambda self, data: setattr(self, "new", data.mean()),
    "mean": lambda self, data: setattr(self, "mean", 3.0),
    "seen": lambda self, data: self.seen.append(len(data)),
    "pca": lambda self, data: self.pca.fit(data.signals().features),
}


@pytest.mark.parametrize("attribute", FORGETFUL)
def test_state_that_is_not_declared_stops_the_save(attribute, tmp_path):
    class Mine(Length):
        name = "mine"
        fit = FORGETFUL[attribute]

    guard = sg.Guard(HEAD, detector="mine").fit(FEATURES)
    with pytest.raises(sg.ShiftguardError, match=rf"Mine\.{attribute} would be lost"):
        guard.save(tmp_path)
    assert not list(tmp_path.iterdir())


def test_what_bind_builds_needs_no_declaration_unless_a_stream_changes_it(tmp_path):
    class Counter(sg.adapters.Adapter):
        name = "counter"
        counts: bool = False

        def bind(self, model):
            self.weight, self.calls = model.head.weight, 0

        def forward(self, feed):
            self.calls += self.counts
            return feed.source

    for counts in (False, True):
        guard = sg.Guard(HEAD, detector=None, adapter=Counter(counts=counts))
        guard(FEATURES)
        if counts:
            with pytest.raises(sg.ShiftguardError, match="calls would be lost"):
                guard.save(tmp_path)
        else:
            guard.save(tmp_path)


def test_the_keys_of_a_dict_keep_their_type(tmp_path):
    class Centres(Length):
        name = "centres"
        means: dict[object, Tensor] = fitted()

        def fit(self, data):
            self.means = dict.fromkeys((1, "1", 0.5, (2, 3), None), data.mean())
            return self

        def forward(self, signals):
            return (signals.features - self.means[1]).norm(dim=1)

    guard = sg.Guard(HEAD, detector="centres").fit(FEATURES)
    guard.save(tmp_path)
    loaded = sg.load(tmp_path, HEAD)
    assert list(loaded.detector.means) == [1, "1", 0.5, (2, 3), None]
    assert_same_verdicts(guard(FEATURES), loaded(FEATURES), tolerance=0)
    guard.detector.means = {1: {2, 3}}
    with pytest.raises(sg.ShiftguardError, match=r"Centres\.means holds a set"):
        guard.save(tmp_path)


def test_a_saved_guard_names_no_module_of_ours(tmp_path):
    sg.Guard(HEAD, adapter="auto").fit((FEATURES, LABELS)).save(tmp_path)
    content = json.dumps(json.loads((tmp_path / "guard.json").read_text())["content"])
    assert '"detector:auto"' in content and "shiftguard." not in content


SCORES = {
    "integers": lambda length: (2 * length).long(),
    "booleans": lambda length: length > 7,
    "often minus infinity": lambda length: (length - 6).relu().log(),
    "infinite when far": lambda length: length.where(length < 12, torch.inf),
    "columns": lambda length: length[:, None],
    "NaN": lambda length: (length - 6).log(),
}


@pytest.mark.parametrize("kind", SCORES)
def test_scores_of_any_type_keep_the_promise_or_are_refused(kind):
    class Mine(Length):
        name = "mine"

        def forward(self, signals):
            return SCORES[kind](super().forward(signals))

    guard, rows = sg.Guard(HEAD, detector="mine"), blobs(2000, seed=1)[0]
    if kind in ("columns", "NaN"):
        with pytest.raises(sg.ShiftguardError, match=r"mine.*(\[rows\]|NaN)"):
            guard.fit(rows[:1000])
        return
    verdict = guard.fit(rows[:1000])(rows[1000:])
    assert verdict.unknown.float().mean() < 0.06 and verdict.calibrated.all()
    assert kind == "booleans" or guard(10 * rows[:50]).unknown.all()
