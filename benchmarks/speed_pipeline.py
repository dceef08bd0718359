"""From files to verdicts, in Python and on the command line, beside a tuned script."""

import io
import random
import subprocess
import sys
import time
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import torch
from PIL import Image
from torch import nn
from tuned_script import ImageScript, TextScript

import shiftguard as sg
from shiftguard.models.accelerate import graphs, shipping

from common import (
    CIFAR_TRANSFORM,
    DISTILBERT,
    RESNET_18,
    RESNET_50,
    by_name,
    files,
    peak_bytes,
    race,
    seconds,
    show,
    table,
)

GUARDS = {"Guard": None, "Guard, bfloat16": "bfloat16", "Guard, int8": "int8"}


def command(*arguments):
    """Runs shiftguard, and returns its peak memory in MB."""
    line = [sys.executable, "-m", "shiftguard", *map(str, arguments)]
    process = subprocess.Popen(line, stdout=subprocess.DEVNULL, cwd=Path(__file__).parent)
    return peak_bytes(process) / 1e6


def write_folder(folder, pictures):
    (folder / "photos").mkdir(parents=True)
    for number, picture in enumerate(pictures):
        (folder / "photos" / f"{number}.jpg").write_bytes(picture)
    return folder


def show_rates(title, rows, taken):
    lines = [(name, f"{rows / x:.1f}", f"{taken['Script'] / x:.2f}") for name, x in taken.items()]
    show(title, ["", "Rows a second", "Times the script's"], lines)


def start_up(guard, one_row):
    """Seconds, once a first command has left what a quick start needs."""
    check = partial(command, "check", guard, one_row, "-o", guard.with_name("one.csv"))
    check()
    while any(map(shipping.is_under_way, graphs.cache_folder().iterdir())):
        time.sleep(0.2)
    return seconds(check)


def through_the_command(guard, data, one_row, work):
    guard.save(work / "guard")
    check = partial(command, "check", work / "guard", "-o", work / "verdicts.csv")
    start = start_up(work / "guard", one_row)
    return {f"`check`, with its {start:.1f} s to start": seconds(partial(check, data))}


def enlarged(picture):
    """With grain, so that the file takes a camera's few megabytes."""
    image = Image.open(io.BytesIO(picture)).convert("RGB").resize((4000, 3000))
    grain = Image.effect_noise(image.size, 40).convert("RGB")
    Image.blend(image, grain, 0.1).save(buffer := io.BytesIO(), "jpeg", quality=88)
    return buffer.getvalue()


def folder(data):
    pictures, normal = (files(data, f"imagenet/{x}", slice(192)) for x in ("val1k", "train1k"))
    guards = {title: sg.Guard(RESNET_50, precision=x).fit(normal) for title, x in GUARDS.items()}
    script, guard = ImageScript(RESNET_50), guards["Guard"].warm_up(pictures[:8])
    with TemporaryDirectory() as work:
        work = Path(work)
        small = write_folder(work / "small", pictures)
        large = write_folder(work / "large", map(enlarged, pictures[:32]))

        def runs(photos):
            ours = {title: partial(x, photos) for title, x in guards.items()}
            return {"Script": partial(script.score, photos), **ours}

        taken = race(runs(small), repeats=2)
        taken |= through_the_command(guard, small, small / "photos/0.jpg", work)
        show_rates("192 photos, ResNet-50", 192, taken)
        show_rates("32 photos of 12 megapixels", 32, race(runs(large), 2))


def texts(data):
    """Queries, reviews, dialogues and posts, shuffled."""
    sources = ("clinc150_test", "sst2_dev", "samsum", "reddit_dreaddit")
    rows = [x[:1500] for name in sources for x in table(data, f"text/{name}", slice(48))["text"]]
    random.Random(0).shuffle(rows)
    script, normal = TextScript(DISTILBERT), table(data, "text/sst2_train", slice(400))
    guards = {title: sg.Guard(DISTILBERT, precision=x).fit(normal) for title, x in GUARDS.items()}
    guards["Guard, energy"] = sg.Guard(DISTILBERT, detector="energy").fit(normal).warm_up(rows[:4])
    guard = guards["Guard"].warm_up(rows[:4])
    with TemporaryDirectory() as work:
        work = Path(work)
        file, one = work / "texts.jsonl", work / "one.jsonl"
        pd.DataFrame({"text": rows}).to_json(file, orient="records", lines=True)
        pd.DataFrame({"text": rows[:1]}).to_json(one, orient="records", lines=True)
        ours = {title: partial(x, file) for title, x in guards.items()}
        taken = race({"Script": partial(script.score, file), **ours}, repeats=1)
        taken |= through_the_command(guard, file, one, work)
    show_rates(f"{len(rows)} texts of mixed lengths, DistilBERT", len(rows), taken)


def compare(data):
    known = files(data, "imagenet/val1k", slice(None))
    unknown = files(data, "ood224/dtd", slice(None))
    plain = sg.Guard(RESNET_18, detector=None)
    plain(known[:2])
    taken = seconds(lambda: plain(known + unknown))
    compared = seconds(lambda: sg.compare(RESNET_18, known, unknown))
    row = (len(known + unknown), f"{taken:.1f}", f"{compared:.1f}", f"{compared / taken:.2f}")
    show("`compare` on ResNet-18", ["Photos", "One pass, s", "`compare`, s", "Ratio"], [row])


def tiny_model():
    """The command imports this. A model that costs nothing shows how the rest scales."""
    torch.manual_seed(0)
    body = nn.Conv2d(3, 16, 16, 16), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*body, nn.Linear(64, 10)), CIFAR_TRANSFORM


def scaling(data):
    pictures, rows = files(data, "cifar/cifar10_test", slice(None)), []
    model, preprocess = tiny_model()
    with TemporaryDirectory() as work:
        work = Path(work)
        sg.Guard(model, preprocess=preprocess).fit(pictures[:1000]).save(work / "guard")
        for count in (1, 10_000, 100_000):
            file = work / "pictures.parquet"
            pd.DataFrame({"image": list(islice(cycle(pictures), count))}).to_parquet(file)
            options, peak = ("--model=speed_pipeline:tiny_model", "-o", work / "verdicts.csv"), []
            run = partial(command, "check", work / "guard", file, *options)
            taken = seconds(lambda run=run, peak=peak: peak.append(run()))
            rows.append((f"`check`, {count:,} rows", f"{taken:.1f}", f"{peak[0]:.0f}"))
    taken = race({"help": partial(command, "--help")})["help"]
    show("Commands", ["", "Seconds", "Peak MB"], [("`--help`", f"{taken:.2f}", ""), *rows])


PARTS = by_name(folder, texts, compare, scaling)
