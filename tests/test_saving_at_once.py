"""Saves and loads that overlap leave, and give, a whole guard."""

import multiprocessing
import threading
from pathlib import Path

import pytest

from shiftguard.guard import saving
from shiftguard.parts import Part


class Payload(Part, tag="test-payload"):
    content: bytes


def save_often(folder, number):
    for _ in range(25):
        saving.write(folder, Payload(bytes([number]) * 1000))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("kind", [threading.Thread, multiprocessing.get_context("fork").Process])
def test_saves_and_loads_at_once(kind, tmp_path):
    saving.write(tmp_path, Payload(bytes(1000)))
    writers = [kind(target=save_often, args=(tmp_path, number)) for number in (1, 2, 3)]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        assert len(set(saving.read(tmp_path, Payload).content)) == 1
    assert not any(getattr(writer, "exitcode", 0) for writer in writers)
    assert saving.read(tmp_path, Payload).content[0] in (1, 2, 3)
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".json", ".safetensors"]


def test_a_save_in_the_middle_of_a_load(tmp_path, monkeypatch):
    saving.write(tmp_path, Payload(b"old"))
    read_bytes = Path.read_bytes

    def overtaken(path):
        if path.suffix == ".safetensors":
            monkeypatch.undo()
            saving.write(tmp_path, Payload(b"new"))
        return read_bytes(path)

    monkeypatch.setattr(Path, "read_bytes", overtaken)
    assert saving.read(tmp_path, Payload).content == b"new"


def test_a_load_writes_nothing(tmp_path):
    saving.write(tmp_path, Payload(b"kept"))
    before = tmp_path.stat().st_mtime_ns
    assert saving.read(tmp_path, Payload).content == b"kept"
    assert tmp_path.stat().st_mtime_ns == before
