"""The server's throughput against the library's, and its memory under malformed requests."""

import base64
import http.client
import io
import json
import os
import random
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import psutil
from PIL import Image

import shiftguard as sg

from common import CIFAR_TRANSFORM, MINILM, RESNET_18, cifar_resnet, files, race, show, table

CLIENTS = 16
JSON = "application/json"


def cifar_model():
    """The server imports this."""
    return cifar_resnet(Path(os.environ["BENCHMARK_DATA"]))


@contextmanager
def served(guard, *options):
    """The process of `shiftguard serve`, and its port on loopback."""
    with tempfile.TemporaryDirectory() as folder:
        guard.save(folder)
        command = [sys.executable, "-m", "shiftguard", "serve", folder, "--port=0", *options]
        here = Path(__file__).parent
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=here) as server:
            try:
                yield psutil.Process(server.pid), int(server.stdout.readline().rpartition(":")[2])
            finally:
                server.terminate()
                server.communicate()


def send(port, requests):
    """Each client sends its next request when it has the last answer. Counts the statuses."""

    def client(own):
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
            for media, body in own:
                connection.request("POST", "/check", body, {"Content-Type": media})
                response = connection.getresponse()
                response.read()
                yield response.status

    with ThreadPoolExecutor(CLIENTS) as pool:
        shares = (requests[number::CLIENTS] for number in range(CLIENTS))
        return sum(pool.map(Counter, map(client, shares)), Counter())


def throughput(data):
    def compare(name, guard, rows, ways):
        def in_small_batches():
            """The most that a server can gather from clients that send one row each."""
            for at in range(0, len(rows), CLIENTS):
                guard(rows[at : at + CLIENTS])

        def ask(requests):
            assert set(send(port, requests)) == {200}

        with served(guard.warm_up(rows[:8])) as (_, port):
            runs = {way: partial(ask, requests) for way, requests in ways.items()}
            for run in runs.values():  # the server takes the cached graph meanwhile
                run()
            offline = {"offline": lambda: guard(rows), "offline, 16 at a time": in_small_batches}
            seconds = race(offline | runs, repeats=3)
        for way, taken in seconds.items():
            yield name, way, f"{len(rows) / taken:,.1f}", f"{seconds['offline'] / taken:.0%}"

    def in_requests_of(size):
        parts = (texts[at : at + size] for at in range(0, len(texts), size))
        return [(JSON, json.dumps({"texts": part}).encode()) for part in parts]

    photos = files(data, "imagenet/val1k", slice(128))
    guard = sg.Guard(RESNET_18).fit(files(data, "imagenet/subset_val", slice(100)))
    rows = list(
        compare(
            "ResNet-18", guard, photos, {"served, 1 a request": [("image/jpeg", x) for x in photos]}
        )
    )

    texts = table(data, "text/clinc150_test", slice(1024))["text"]
    guard = sg.Guard(MINILM).fit(table(data, "text/clinc150_val", slice(1000))["text"])
    rows += compare(
        "MiniLM",
        guard,
        texts,
        {"served, 16 a request": in_requests_of(16), "served, 1 a request": in_requests_of(1)},
    )
    header = ["Model", "Way", "Rows a second", "Of offline"]
    show(f"Throughput with {CLIENTS} clients, on the same cores", header, rows)


def malformed(file, chance):
    def picture(side):
        Image.new("1", (side, side)).save(buffer := io.BytesIO(), "png")
        return buffer.getvalue()

    def damaged(body):
        at = chance.randrange(len(body))
        return body[:at] + chance.randbytes(8) + body[at + chance.choice([8, len(body)]) :]

    body = json.dumps({"images": [base64.b64encode(file).decode()]}).encode()
    makers = [
        lambda: ("image/png", damaged(file)),
        lambda: ("image/png", chance.randbytes(chance.randrange(5000))),
        lambda: ("image/png", picture(1100)),
        lambda: ("image/png", bytes(2**20 + 1)),
        lambda: ("text/plain", b"hello"),
        lambda: (JSON, damaged(body)),
        lambda: (JSON, b"[" * 10_000),
        lambda: (JSON, json.dumps({"images": [None, 1, {}]}).encode()),
        lambda: (JSON, json.dumps({"images": ["photos/cat.png"]}).encode()),
        lambda: (JSON, json.dumps({"images": [""] * 2000}).encode()),
    ]
    return chance.choice(makers)()


def endurance(data):
    os.environ["BENCHMARK_DATA"] = str(data.resolve())
    pictures, chance = files(data, "cifar/cifar10_test", slice(None)), random.Random(0)
    guard = sg.Guard(cifar_model(), preprocess=CIFAR_TRANSFORM).fit(pictures[:1000])
    limits = ("--max-megabytes=1", "--max-megapixels=1")
    rows, statuses = [], Counter()
    with served(guard, "--model=speed_server:cifar_model", *limits) as (server, port):
        for _ in range(5):
            requests = [
                malformed(file, chance) if number % 10 == 0 else ("image/png", file)
                for number, file in enumerate(chance.choices(pictures[1000:], k=2000))
            ]
            statuses += send(port, requests)
            answers = ", ".join(f"{code}: {count:,}" for code, count in sorted(statuses.items()))
            rows.append((f"{statuses.total():,}", answers, f"{server.memory_info().rss / 1e6:.1f}"))
    show("ResNet-20, a tenth of requests malformed", ["Requests", "Statuses", "Memory, MB"], rows)


PARTS = {"server": throughput, "endurance": endurance}
