"""Each kind of guard through Python, the command line and the server, on one row and on many."""

import base64
import json
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import pandas as pd
from speed_pipeline import command, start_up
from speed_server import JSON, send, served

import shiftguard as sg

from common import MINILM, RESNET_18, VIT_TINY, files, race, seconds, show, table


class Kind(NamedTuple):
    model: str
    options: dict[str, Any]
    normal: Any
    rows: list[Any]
    field: str  # of a request


def kinds(data):
    photos, more = (files(data, f"imagenet/{x}", slice(96)) for x in ("train1k", "val1k"))
    bottles = files(data, "defects/mvtec_bottle", slice(192))
    chats = pd.read_json(data / "text/sgd_travel.jsonl", lines=True).messages
    chats = [turns[:4] for turns in chats[:256]]
    pairs = table(data, "text/wmt14_en_de", slice(356))
    pairs = list(map(sg.Pair, pairs["text"], pairs["target"]))
    intents, requests = (table(data, f"text/clinc150_{x}", slice(1024)) for x in ("val", "test"))
    classes = {"classes": ["dog", "bird", "car", "tool"]}
    return {
        "Intents": Kind(MINILM, {}, intents, requests["text"], "texts"),
        "Conversations": Kind(MINILM, {}, {"messages": chats[:128]}, chats[128:], "messages"),
        "Pairs": Kind("cross-encoder/ms-marco-MiniLM-L6-v2", {}, pairs[:100], pairs[100:], "pairs"),
        "Adapter `auto`, idle": Kind(RESNET_18, {"adapter": "auto"}, photos, more, "images"),
        "Second encoder": Kind(RESNET_18, {"encoder": VIT_TINY}, photos, more, "images"),
        "Inspection": Kind(RESNET_18, {}, bottles[:96], bottles[96:], "images"),
        "Zero-shot": Kind("google/siglip-base-patch16-224", classes, photos, more[:16], "images"),
    }


def as_file(kind, rows, path):
    columns = {{"images": "image", "texts": "text"}.get(kind.field, kind.field): rows}
    if kind.field == "pairs":
        columns = {"text": [x.first for x in rows], "text_pair": [x.second for x in rows]}
    pd.DataFrame(columns).to_parquet(path)
    return path


def as_request(kind, rows):
    if kind.field == "images":
        rows = [base64.b64encode(x).decode() for x in rows]
    if kind.field == "pairs":
        rows = [[x.first, x.second] for x in rows]
    return JSON, json.dumps({kind.field: rows}).encode()


def _times(kind, work):
    rows, count = kind.rows, len(kind.rows)
    guard = sg.Guard(kind.model, **kind.options).fit(kind.normal).warm_up(rows[:4])
    own = {name: x for name, x in kind.options.items() if name == "classes"}
    plain = sg.Guard(kind.model, detector=None, **own).warm_up(rows[:4])
    runs = {"plain": partial(plain, rows), "guard": partial(guard, rows)}
    taken = race(runs | {"one": lambda: [guard([x]) for x in rows[:8]]}, repeats=1)
    python = [taken["plain"] / count, taken["guard"] / count, taken["one"] / 8]

    guard.save(work / "guard")
    one, many = (as_file(kind, x, work / f"{len(x)}.parquet") for x in (rows[:1], rows))
    check = partial(command, "check", work / "guard", many, "-o", work / "verdicts.csv")
    commands = [start_up(work / "guard", one), seconds(partial(check, "--report", work / "a.html"))]

    with served(guard) as (_, port):
        whole = [as_request(kind, rows[at : at + 16]) for at in range(0, count, 16)]
        lone = [as_request(kind, [x]) for x in rows[:8]]
        runs = {"many": partial(send, port, whole), "one": lambda: [send(port, [x]) for x in lone]}
        assert set(runs["many"]()) == {200}
        taken = race(runs, repeats=1)
    server = [taken["many"] / count, taken["one"] / 8]
    return count, *(f"{1000 * x:.1f}" for x in python + server), *(f"{x:.1f}" for x in commands)


def features(data):
    def rows():
        for title, kind in kinds(data).items():
            with TemporaryDirectory() as work:
                yield title, *_times(kind, Path(work))

    python = ["No detector, ms a row", "Guard, ms a row", "One row, ms"]
    others = [
        "Served, ms a row",
        "One row served, ms",
        "`check` of one row, s",
        "Of all, with a report, s",
    ]
    show("Each kind of guard", ["", "Rows", *python, *others], rows())


PARTS = {"features": features}
