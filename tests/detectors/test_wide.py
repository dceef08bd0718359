"""Far more features than rows: statistics are solved in the rows' span."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import shiftguard as sg
from shiftguard.core import Reference
from shiftguard.core.stats.moments import moments
from shiftguard.detectors import Mahalanobis, RelativeMahalanobis, ViM

from helpers import blobs, generator, reference, signals


@pytest.mark.parametrize(
    "detector",
    [
        Mahalanobis(),
        Mahalanobis(normalise=True),
        Mahalanobis(shrinkage=0.0),
        Mahalanobis(shrinkage=0.3),
        RelativeMahalanobis(),
        ViM(),
        ViM(dimensions=5),
    ],
    ids=str,
)
@pytest.mark.parametrize("classes", [3, 30])
def test_the_span_gives_the_scores_of_the_whole_space(detector, classes, monkeypatch):
    features, labels, head = blobs(60, classes, width=200)
    new = torch.cat([features[40:], features[:5] + 3])

    def scores():
        data = reference(features[:40], labels[:40], head.weight, head.bias)
        vars(data)["outliers"] = Reference.of(signals(data, features[40:] * 2))
        return data.moments().basis is not None, detector.fresh().fit(data)(signals(data, new))

    in_span, ours = scores()
    monkeypatch.setattr(
        "shiftguard.core.reference.moments_in_span", lambda x, y, n: moments([(x, y)], n)
    )
    also_in_span, dense = scores()
    assert in_span and not also_in_span
    torch.testing.assert_close(ours, dense, rtol=1e-4, atol=1e-4 * float(dense.abs().max()))


class Largest(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        assert not isinstance(result, torch.Tensor) or result.nbytes < 100e6
        return result


@pytest.mark.parametrize("name", ["auto", "mahalanobis", "relative-mahalanobis", "vim"])
def test_a_wide_head_forms_no_large_matrix(name):
    model = nn.Sequential(
        nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(32768, 10)
    )
    pixels = torch.randn(210, 3, 32, 32, generator=generator(0))
    with Largest():
        guard = sg.Guard(model, detector=name).fit(pixels[:200])
        assert guard(pixels[200:]).score.isfinite().all()


def test_a_guard_of_tensors_does_not_pay_for_torchvision():
    code = "import sys, shiftguard as sg; sg.Guard; sys.exit('torchvision' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
