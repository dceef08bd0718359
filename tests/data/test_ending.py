"""A pass that ends early leaves no thread behind, and takes no rows from a live source."""

import subprocess
import sys
import threading

import torch
from torch import nn

import shiftguard as sg

FAILING_FIT = """
import torch, shiftguard as sg

class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 1000
    def __getitem__(self, row):
        for _ in range(30 * (row >= 64)):
            torch.ones(100, 100) @ torch.ones(100, 100)
        return torch.randn(4), "no class"

sg.Guard(torch.nn.Linear(4, 2), classes=["a", "b"]).fit(Slow())
"""


def test_an_error_in_fit_is_an_ordinary_exit():
    done = subprocess.run([sys.executable, "-c", FAILING_FIT], capture_output=True, text=True)
    assert done.returncode == 1 and "no class" in done.stderr.splitlines()[-1]


def test_an_abandoned_stream_leaves_no_thread():
    before = set(threading.enumerate())
    stream = sg.Guard(nn.Linear(4, 2), detector=None, batch_size=2).stream(list(torch.ones(9, 4)))
    next(stream)
    assert set(threading.enumerate()) - before
    del stream
    assert set(threading.enumerate()) <= before


def test_a_live_source_is_not_read_ahead():
    rows = iter(torch.ones(9, 4))
    next(sg.Guard(nn.Linear(4, 2), detector=None, batch_size=2).stream(rows))
    assert len(list(rows)) == 7
