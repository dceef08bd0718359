"""A device without float64, such as Apple's MPS, played by tensors that claim to be there."""

from unittest.mock import MagicMock

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import shiftguard as sg
from shiftguard.adapters._shared import views
from shiftguard.detectors import GradPCA

from helpers import Setting, assert_same_verdicts, images
from odd_models import classifier

MPS = torch.device("mps")
# These may take tensors from both sides.
ACROSS = ("__getitem__", "__setitem__", "copy_", "index_put_", "index_put", "__set__")
ACROSS += ("_has_compatible_shallow_copy_type",)


def is_away(value):
    return isinstance(value, Tensor) and getattr(value.untyped_storage(), "away", False)


class WithoutFloat64(TorchFunctionMode):
    """Computes on the CPU, marks the storage that would be on MPS, and fails as MPS would."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        if name == "__get__" and is_away(args[0]):
            claimed = {"device": MPS, "is_cpu": False, "is_mps": True}
            if func.__self__.__name__ in claimed:
                return claimed[func.__self__.__name__]
        if name in ("to", "cpu"):
            return self.moved(args[0], *(args[1:] if name == "to" else ["cpu"]), **kwargs)
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        away = any(map(is_away, tensors[:1] if name in ACROSS else tensors))
        assert not (away and name in ("numpy", "__array__")), "NumPy cannot read the device"
        if away and name not in ACROSS:
            assert all(is_away(x) or not x.ndim for x in tensors), f"{name} mixes devices"
        elif name in ACROSS[:2] and not away:
            assert not any(map(is_away, tensors)), "the CPU is indexed from the device"
        if kwargs.get("device") is not None:
            away, kwargs["device"] = torch.device(kwargs["device"]).type == "mps", "cpu"
        result = func(*args, **kwargs)
        return self.marked(result) if away else result

    def moved(self, tensor, *args, copy=False, non_blocking=False, device=None, dtype=None):
        for arg in args:
            if isinstance(arg, Tensor):
                device, dtype = MPS if is_away(arg) else "cpu", arg.dtype
            elif isinstance(arg, torch.dtype):
                dtype = arg
            elif isinstance(arg, str | torch.device):
                device = arg
        away = is_away(tensor) if device is None else torch.device(device).type == "mps"
        result = tensor.to(dtype or tensor.dtype, copy=copy or away != is_away(tensor))
        return self.marked(result) if away else result

    def marked(self, result):
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor):
                assert tensor.dtype != torch.float64, "float64 on the device"
                tensor.untyped_storage().away = True
        return result


@pytest.fixture(autouse=True)
def without_the_real_backend(monkeypatch):
    monkeypatch.setattr(torch, "Event", MagicMock())  # which transformers' generation records
    own = views.torch_generator
    for module in ("_shared.views", "cotta"):
        monkeypatch.setattr(
            f"shiftguard.adapters.{module}.torch_generator",
            lambda random, _: own(random, torch.device("cpu")),
        )


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x.double(),
        lambda x: torch.zeros(2, dtype=torch.float64).to(x.device),
        lambda x: x.new_zeros(2, dtype=torch.float64),
        lambda x: x.sum(dtype=torch.float64),
        lambda x: x + torch.ones(2),
        lambda x: x.numpy(),
    ],
)
def test_the_stand_in_fails_as_the_device_would(mistake):
    with WithoutFloat64():
        values = torch.ones(2).to("mps")
        assert values.cpu().double().is_cpu and (2 * values).device == MPS
        with pytest.raises(AssertionError):
            mistake(values)


def check(model, normal, new, folder, **options):
    options |= {"false_alarms": 0.2, "batch_size": 16}
    expected = sg.Guard(model, **options).fit(normal)
    expected.save(folder)
    with WithoutFloat64():
        guards = (
            sg.Guard(model, device="mps", **options).fit(normal),
            sg.load(folder, model, device="mps"),
        )
        verdicts = [guard(new) for guard in guards]
        assert all(guard.model.device == MPS for guard in guards)
    expected = expected(new)
    for verdict in verdicts:
        assert_same_verdicts(verdict, expected, tolerance=1e-2)
        assert (verdict.p_value - expected.p_value).abs().mean() < 0.02


METHODS = [
    *({"detector": x} for x in (*sg.detectors.names(), GradPCA(aggregation="sum"))),
    *({"detector": "knn", "adapter": name} for name in sg.adapters.names()),
]


@pytest.mark.parametrize("options", METHODS, ids=lambda x: "-".join(map(str, x.values())))
def test_every_method_runs_without_float64_on_the_device(options, tmp_path):
    for setting in map(Setting, ("cnn", "vit", "encoder", "seq2seq")):
        rows = setting.data(80), setting.data(16, seed=1)
        try:
            return check(setting.model(), *rows, tmp_path, **options, **setting.options())
        except sg.UnsoundError:
            continue
    raise AssertionError("no model suits the method")


@pytest.mark.parametrize("name", ["prior", "cosine"])
@pytest.mark.parametrize("head", [None, "probe"])
def test_any_head_runs_without_float64_on_the_device(name, head, tmp_path):
    check(classifier(name)[0], images(200), images(16, seed=1)[0], tmp_path, head=head)


def test_a_stream_that_began_on_the_cpu_goes_on_there(tmp_path):
    model, rows = classifier("prior")[0], images(40)[0]
    here, there = sg.adapt(model, "neo"), sg.adapt(model, "neo")
    here(rows), there(rows)
    with WithoutFloat64():
        answer = there.to("mps")(rows + 1).cpu()
    torch.testing.assert_close(answer, here(rows + 1), rtol=1e-4, atol=1e-4)
