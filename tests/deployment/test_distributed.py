"""Several ranks, and runs that were cut short, against one plain process."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch import nn
from torchvision import transforms
from typer.testing import CliRunner

import shiftguard as sg
from shiftguard.cli import app
from shiftguard.data import open_data
from shiftguard.detectors import GradPCA
from shiftguard.distributed import coordinated
from shiftguard.guard.verdict import Verdict

from helpers import (
    Setting,
    as_picture,
    assert_same_verdicts,
    image_folder,
    image_model,
    images,
    picture_transform,
    text_model,
    texts,
    tokenizer,
)

OWN_MODEL = """
import torch
def build():
    return torch.load("model.pt", weights_only=False)
def encoder():
    return torch.load("encoder.pt", weights_only=False)
"""
# One launch runs several commands, since starting torch is most of its time.
RANK = """
import os, shlex, sys
import torch.distributed as dist
from shiftguard import ShiftguardError
from shiftguard.cli import app

dist.init_process_group("gloo")
dist.init_process_group = dist.destroy_process_group = lambda *_, **__: None
for command in sys.argv[1:]:
    try:
        app(shlex.split(command.replace("RANK", os.environ["RANK"])), standalone_mode=False)
    except ShiftguardError as error:
        print("Error:", error)
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    torch.save((image_model(), picture_transform()), folder / "model.pt")
    torch.save((text_model("encoder"), tokenizer()), folder / "encoder.pt")
    sentences, labels = texts(1400)  # several batches for each rank
    pd.DataFrame({"text": sentences, "label": labels}).to_csv(folder / "texts.csv", index=False)
    (folder / "own_model.py").write_text(OWN_MODEL)
    (folder / "rank.py").write_text(RANK)
    image_folder(folder / "normal", 330)
    today = image_folder(folder / "today0", 150, seed=1)
    for number, image in enumerate(images(150, seed=2)[0]):
        as_picture(0.3 * image + 1).save(today / f"fog{number:03}.png")
    (today / "1" / "broken.png").write_bytes(b"no image")
    shutil.copytree(today, folder / "today1")
    for number in range(16):  # in a batch of each rank
        as_picture(torch.zeros(3, 16, 16)).save(folder / "today1" / f"fog{number:03}.png")
    return folder


def two_ranks(folder, *arguments):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    done = subprocess.run(
        [sys.executable, *launch, *meeting, *arguments],
        cwd=folder,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def test_two_ranks_equal_one_process(project, monkeypatch):
    monkeypatch.chdir(project)
    model, transform = image_model(), picture_transform()
    guard = sg.Guard(model, preprocess=transform, batch_size=8).fit("normal")
    sg.Guard(model, preprocess=transform, adapter="neo").fit("normal").save("adaptive")

    fit = ["fit", "own_model:build", "normal", "-o", "guard", "--batch-size=8", "--device=cpu"]
    assert two_ranks(project, "-m", "shiftguard", *fit).count("Saved the guard") == 1
    shared = sg.load("guard", model)
    torch.testing.assert_close(shared.fitted.state_dict(), guard.fitted.state_dict())

    own = "--model own_model:build --device cpu"
    printed = two_ranks(
        project,
        "rank.py",
        f"check guard today0 -o verdicts.parquet {own}",
        f"check guard todayRANK -o mixed.csv {own}",
        f"check adaptive today0 {own}",
        "fit own_model:build normal -o probed --head probe --device cpu",
        "fit own_model:encoder texts.csv -o encoded --device cpu",
    )
    expected, found = guard("today0").to_pandas(), pd.read_parquet("verdicts.parquet")
    pd.testing.assert_frame_equal(found, expected, rtol=1e-4)
    assert guard.drift.alarm and 0 < expected.calibrated.sum() < 300
    assert printed.count(str(guard.drift)[:50]) == 1
    assert "Rank 1 has other weights, options or data" in printed
    assert "neo learns from the rows in their order" in printed
    assert not Path("mixed.csv").exists() and not list(project.glob(".*"))
    probed = sg.Guard(model, preprocess=transform, head="probe").fit("normal")
    torch.testing.assert_close(sg.load("probed", model)("today0").score, probed("today0").score)

    # Once the first batch shows labels, the ranks start again from the second without token states.
    encoder = sg.Guard(text_model("encoder"), preprocess=tokenizer())
    assert encoder.detector.wishes(encoder.model)
    encoder.fit("texts.csv")
    shared = sg.load("encoded", text_model("encoder"))
    torch.testing.assert_close(shared.fitted.state_dict(), encoder.fitted.state_dict())
    assert_same_verdicts(shared(texts(50, seed=1)[0]), encoder(texts(50, seed=1)[0]))


def test_check_fails_on_drift_only_when_asked(project, monkeypatch, tmp_path):
    monkeypatch.chdir(project)
    sg.Guard(image_model(), preprocess=picture_transform()).fit("normal").save(tmp_path)
    image_folder(calm := tmp_path / "calm", 60, seed=5)

    def exit_code(data, *options):
        command = ["check", str(tmp_path), str(data), "--model=own_model:build", *options]
        return CliRunner().invoke(app, command, catch_exceptions=False).exit_code

    assert exit_code("today0") == exit_code(calm, "--fail-on-drift") == 0
    assert exit_code("today0", "--fail-on-drift", "-o", str(tmp_path / "v.csv")) == 3
    assert len(pd.read_csv(tmp_path / "v.csv")) == 301


class Killed(BaseException):
    pass


def fit(shards, data, model=None, killed=False, **options):
    """The guard, and the number of rows that came from shards."""
    options = {"preprocess": picture_transform()} | options
    guard = sg.Guard(model or image_model(), **options)
    source = open_data(data, guard.model.modality)
    try:
        with coordinated(guard, [source], shards) as coordinator:
            guard.fit(*coordinator.shared_sources())
            if killed:
                raise Killed
    except Killed:
        pass
    return guard, coordinator.resumed_rows


@pytest.fixture
def normal(project, tmp_path):
    return shutil.copytree(project / "normal", tmp_path / "normal")


def test_a_killed_fit_resumes(normal, tmp_path):
    shards = tmp_path / "shards"
    first, _ = fit(shards, normal, killed=True)
    whole = sorted(shards.iterdir(), key=lambda path: -path.stat().st_size)
    whole[0].unlink()
    whole[1].write_bytes(whole[1].read_bytes()[:-1])
    (shards / "notes.txt").write_text("mine")
    second, resumed = fit(shards, normal)
    assert resumed == 330 - 2 * 64
    assert torch.equal(first.fitted.threshold.scores, second.fitted.threshold.scores)
    assert [path.name for path in shards.iterdir()] == ["notes.txt"]


def other_weights():
    model = image_model()
    model[-1].bias.data[0] += 1e-3
    return {"model": model}


def other_code():
    model = image_model()
    model[5] = nn.LeakyReLU()
    return {"model": model}


CHANGES = {
    "weights": other_weights,
    "code": other_code,
    "head": lambda: {"head": "probe"},
    "needs": lambda: {"detector": GradPCA(layers=("3",))},
    "preprocessing": lambda: {"preprocess": transforms.Compose(picture_transform().transforms[1:])},
}


@pytest.mark.parametrize("change", CHANGES)
def test_shards_of_another_model_are_never_reused(change, normal, tmp_path):
    fit(tmp_path / "shards", normal, killed=True)
    assert fit(tmp_path / "shards", normal, **CHANGES[change]())[1] == 0


def test_a_changed_file_is_read_again_whatever_its_size_and_date(normal, tmp_path):
    path = normal / "3" / "last.bmp"
    as_picture(torch.zeros(3, 16, 16)).save(path)
    before = path.stat()
    fit(tmp_path / "shards", normal, killed=True)
    as_picture(torch.ones(3, 16, 16)).save(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert fit(tmp_path / "shards", normal)[1] == 320


def test_a_preprocessing_function_counts_by_its_output(normal, tmp_path):
    as_picture(torch.zeros(3, 40, 40)).save(normal / "3" / "last.png")

    def brightening_large_ones(amount):
        return lambda image: picture_transform()(image) + amount * (image.width == 40)

    fit(tmp_path / "shards", normal, killed=True, preprocess=brightening_large_ones(0))
    assert fit(tmp_path / "shards", normal, preprocess=brightening_large_ones(1))[1] == 320


def test_keyword_tensors_count_by_their_values(tmp_path):
    def resumed(seed):
        ids = torch.randint(4, 40, (100, 8), generator=torch.Generator().manual_seed(seed))
        ids[:2] = 5  # these rows are the canary, which must not be what tells the runs apart
        options = {"preprocess": tokenizer(), "detector": "knn"}
        return fit(tmp_path, {"input_ids": ids}, text_model(), killed=True, **options)[1]

    assert [resumed(seed) for seed in (0, 1, 0)] == [0, 0, 100]


def test_resumed_verdicts_equal_the_guards_own(tmp_path):
    setting = Setting("classifier")
    guard = sg.Guard(setting.model(), detector="ap-ood", **setting.options(), batch_size=4)
    guard.fit(setting.data(100))
    rows = [*setting.data(6, seed=1), "alpha beta gamma", "delta cat", "", " ", None, ""]
    expected = guard(rows).to_pandas(logits=True)
    guard.reset()

    def running():
        return coordinated(guard, [open_data(rows, "text")], tmp_path)

    with pytest.raises(Killed), running() as coordinator:
        batches = coordinator.judged(logits=True)
        next(batches), next(batches)
        raise Killed
    guard.reset()
    with running() as coordinator:
        parts = [judged for _, judged in coordinator.judged(logits=True)]
    names = guard.fitted.column_names(guard.model)
    found = Verdict.of(parts, names, guard.classes).to_pandas(logits=True)
    pd.testing.assert_frame_equal(found, expected)
    assert coordinator.resumed_rows == 8
