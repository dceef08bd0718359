"""The server, over a real socket on loopback."""

import base64
import io
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import httpx
import numpy as np
import pytest
import torch
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from torchvision import transforms

import shiftguard as sg
from shiftguard import serving
from shiftguard.serving.listening import web_server

from helpers import Setting, as_picture, blobs, image_model, images, picture_transform

TOKEN = "a-token-for-these-tests"


@contextmanager
def served(guard, **options):
    with serving.listen("127.0.0.1", 0, options.get("token")) as listener:
        server = web_server(serving.create_app(guard, **options))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with httpx.Client(base_url=url, trust_env=False, timeout=30) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def png(picture):
    picture.save(file := io.BytesIO(), "png")
    return file.getvalue()


def encoded(files):
    return {"images": [base64.b64encode(file).decode() for file in files]}


@cache
def files(rows, seed=0):
    return [png(as_picture(x)) for x in images(rows, seed)[0]]


def image_guard(preprocess=None):
    return sg.Guard(image_model(), preprocess=preprocess or picture_transform()).fit(files(100))


def head():
    return blobs(1)[2]


def metric(client, name, **labels):
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return next(x.value for x in samples if (x.name, x.labels) == (f"shiftguard_{name}", labels))


def wait_for_queue(client, length):
    for _ in range(2000):
        if metric(client, "queue") == length:
            return
        time.sleep(0.005)
    raise AssertionError(f"the queue never had {length} requests")


@contextmanager
def stalled(guard):
    """The guard waits, so that requests pile up."""
    go_on = threading.Event()
    hook = guard.detector.register_forward_pre_hook(lambda *_: go_on.wait(30) and None)
    try:
        yield
    finally:
        go_on.set()
        hook.remove()


def assert_answers(response, verdict):
    assert response.status_code == 200, response.text
    rows = response.json()["verdicts"]
    for name in ("label_name", "error"):
        assert [row[name] for row in rows] == getattr(verdict, name)
    assert [row["unknown"] for row in rows] == verdict.unknown.tolist()
    scores = [np.inf if row["score"] is None else row["score"] for row in rows]
    np.testing.assert_allclose(scores, verdict.score, rtol=1e-3, atol=1e-3)


def test_images_come_as_base64_or_as_a_file():
    guard, some = image_guard(), [*files(3, seed=1), b"not an image", files(1)[0][:200]]
    expected, first = guard(some), guard(some[:1])
    with served(guard) as client:
        assert_answers(client.post("/check", json=encoded(some)), expected)
        response = client.post(
            "/check?logits=true", content=some[0], headers={"content-type": "image/png"}
        )
        assert_answers(response, first)
        assert response.json()["verdicts"][0]["logits"] == pytest.approx(first.logits[0].tolist())
        assert client.post("/check", json={"images": []}).json()["verdicts"] == []
        assert metric(client, "rows_total", verdict="error") == 2
        assert metric(client, "requests_total", status="200") == 3
        assert client.get("/health").json() == {"status": "ok"}
        body = client.get("/openapi.json").json()["paths"]["/check"]["post"]["requestBody"]
        assert set(body["content"]) == {"application/json", "image/*"}
        assert "swagger" in client.get("/docs").text


def test_a_path_or_url_is_never_opened(tmp_path):
    (path := tmp_path / "digit.png").write_bytes(files(1)[0])
    with served(image_guard()) as client, socket.create_server(("127.0.0.1", 0)) as other:
        url = f"http://127.0.0.1:{other.getsockname()[1]}/digit.png"
        for name in (str(path), path.as_uri(), url):
            assert client.post("/check", json={"images": [name]}).status_code == 422
            response = client.post("/check", json=encoded([name.encode()]))
            assert "not an image" in response.json()["verdicts"][0]["error"]
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()


def test_texts(tmp_path):
    setting = Setting("classifier")
    guard = sg.Guard(setting.model(), **setting.options()).fit(setting.data(100))
    (path := tmp_path / "texts.txt").write_text("cat\ndog\n")
    texts = [*setting.data(3, seed=1), "", str(path), "cat " * 100]
    expected = guard(texts)
    with served(guard, limits=serving.Limits(characters=2000)) as client:
        assert_answers(client.post("/check", json={"texts": texts}), expected)
        assert client.post("/check", json={"texts": ["a" * 1001] * 2}).status_code == 413


def test_malformed_requests_are_refused_with_a_reason():
    features = blobs(200)[0]
    bodies = [
        *(b"", b"{", b"[]", b"null", b"\xff\xfe", b"[" * 5000, b'{"tensors": ["\\ud800"]}'),
        *(b'{"texts": ["a"]}', b'{"tensors": 1}', b'{"tensors": [1]}', b'{"tensors": [[1, 2]]}'),
        *(
            b'{"tensors": [[[1], 2]]}',
            b'{"tensors": [[{}]]}',
            b'{"tensors": [[1%s]]}' % (b"0" * 400),
        ),
    ]
    json = {"content-type": "application/json"}
    with served(sg.Guard(head()).fit(features)) as client:
        for body in bodies:
            response = client.post("/check", content=body, headers=json)
            assert response.status_code == 422, body
            assert "tensor" in response.json()["detail"]
        for options in ({"data": {"a": "b"}}, {"files": {"a": b"b"}}, {"content": b"a"}):
            assert client.post("/check", **options).status_code == 415
        body = b'{"tensors": [[NaN%s], [1e300%s]]}' % ((b",0" * 11,) * 2)
        rows = client.post("/check", content=body, headers=json).json()["verdicts"]
        assert all(row["error"] and row["unknown"] for row in rows)


def test_limits():
    limits = serving.Limits(body_bytes=50_000, rows=4, pixels=10_000, upload_seconds=0.2)
    file = {"content-type": "image/png"}
    with served(image_guard(), limits=limits) as client:
        for reason, request in {
            "50,001 bytes": {"content": bytes(50_001), "headers": file},
            "bytes or more": {"content": iter([bytes(30_000)] * 2), "headers": file},
            "5 rows": {"json": encoded(files(5))},
            "12,800 pixels": {"json": encoded([png(Image.new("1", (80, 80)))] * 2)},
        }.items():
            response = client.post("/check", **request)
            assert response.status_code == 413 and reason in response.text
        start = b"POST /check HTTP/1.1\r\nhost: localhost\r\ncontent-type: image/png\r\n"
        for length, status in ((10**12, b"413"), (10, b"408")):  # neither body is ever sent
            with socket.create_connection(("127.0.0.1", client.base_url.port), 10) as connection:
                connection.sendall(start + b"content-length: %d\r\n\r\n" % length)
                assert connection.recv(99).split()[1] == status
        assert metric(client, "queue") == 0


def test_waiting_requests_share_a_batch_and_a_full_queue_refuses():
    guard, some = image_guard(), files(12, seed=1)
    expected = [guard([file]) for file in some]
    with served(guard, limits=serving.Limits(queue=12)) as client, ThreadPoolExecutor(12) as pool:
        with stalled(guard):
            answers = [pool.submit(client.post, "/check", json=encoded([x])) for x in some]
            wait_for_queue(client, 12)
            refusal = client.post("/check", json=encoded(some[:1]))
            assert refusal.status_code == 503 and refusal.headers["retry-after"]
            assert client.get("/health").status_code == 200
        for answer, verdict in zip(answers, expected, strict=True):
            assert_answers(answer.result(), verdict)
        assert metric(client, "batch_rows_count") <= 3


def test_one_request_does_not_fail_another():
    guard = image_guard(transforms.ToTensor())  # so images of two sizes do not stack
    small, large = files(1)[0], png(Image.new("RGB", (24, 24)))
    with served(guard) as client, ThreadPoolExecutor(4) as pool:
        with stalled(guard):
            requests = ([small], [small], [small, large], [large])
            answers = [pool.submit(client.post, "/check", json=encoded(x)) for x in requests]
            wait_for_queue(client, 4)
        assert [x.result().status_code for x in answers] == [200, 200, 422, 200]


def test_who_may_ask(monkeypatch):
    guard = sg.Guard(head()).fit(blobs(200)[0])
    routes = [("POST", "/check"), ("GET", "/drift"), ("GET", "/metrics"), ("DELETE", "/stream")]
    with served(guard, token=TOKEN) as client:
        for method, route in routes:
            for given in (b"Basic a", b"Bearer wrong", "Bearer é".encode()):
                response = client.request(method, route, headers={"authorization": given})
                assert response.status_code == 401
            allowed = {"authorization": f"Bearer {TOKEN}"}
            assert client.request(method, route, json={"tensors": []}, headers=allowed).is_success
        assert client.get("/health").is_success
    with served(guard) as client:
        for host, status in {"localhost:1": 200, "[::1]:1": 200, "127.0.0.1.test": 403}.items():
            assert client.get("/drift", headers={"host": host}).status_code == status
        with pytest.raises(sg.ShiftguardError, match="Cannot listen"):
            serving.listen("127.0.0.1", client.base_url.port, None)

    monkeypatch.delattr(socket, "create_server")  # a refusal comes before any socket
    for host in ("0.0.0.0", "::", "", "server.test"):
        with pytest.raises(sg.ShiftguardError, match="needs a token"):
            serving.listen(host, 0, None)
    with pytest.raises(sg.ShiftguardError, match="16 or more"):
        serving.listen("127.0.0.1", 0, "short")


@pytest.mark.parametrize("adapter", ["neo", "auto"])
def test_the_stream_survives_a_restart(adapter, tmp_path):
    features = blobs(800)[0]
    sg.Guard(head(), adapter=adapter).fit(features[:600]).save(tmp_path / "guard")
    unbroken = sg.load(tmp_path / "guard", head())

    def started(guard=None):
        guard = guard or sg.load(tmp_path / "guard", head())
        return served(guard, state=serving.StateFolder(tmp_path / "state", guard))

    for rows in (features[600:] + 3 * blobs(200, seed=1)[0].flip(1)).split(100):
        with started() as client:
            assert_answers(client.post("/check", json={"tensors": rows.tolist()}), unbroken(rows))
            assert client.get("/drift").json() == pytest.approx(unbroken.drift.status())
    with started(sg.Guard(head(), adapter=adapter).fit(features[:500])) as client:
        assert client.get("/drift").json()["rows"] == 0
    with started() as client:
        assert metric(client, "drift_alarm") == 1
        with pytest.raises(sg.ShiftguardError, match="another server"):
            started()
        assert client.delete("/stream").status_code == 204
    with started() as client:
        assert client.get("/drift").json()["rows"] == metric(client, "drift_alarm") == 0


def test_the_command_saves_its_stream_when_it_is_stopped(tmp_path):
    features = blobs(200)[0]
    sg.Guard(head()).fit(features).save(tmp_path)
    torch.save(head(), tmp_path / "head.pt")
    source = "import torch\nhead = lambda: torch.load('head.pt', weights_only=False)"
    (tmp_path / "own.py").write_text(source)
    command = [sys.executable, "-m", "shiftguard", "serve", ".", "--port=0", "--model=own:head"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            with httpx.Client(trust_env=False, timeout=60) as client:
                for _ in range(2):
                    client.post(f"{url}/check", json={"tensors": features[:3].tolist()})
        finally:
            server.send_signal(signal.SIGTERM)
            server.communicate()
    guard = sg.load(tmp_path, head())
    state = serving.StateFolder(tmp_path / "streams", guard)
    assert state.resumed and state.guard.drift.rows == 6
