"""The promises that every registered method keeps. A new method is checked here by its name."""

import copy
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch

import shiftguard as sg
from shiftguard.detectors import Fold, GradPCA

from helpers import Setting, assert_same_verdicts, image_model, images

SETTINGS = [Setting(kind) for kind in ("cnn", "vit", "classifier", "seq2seq")]
VARIANTS = [
    Fold(variant="react"),
    Fold(variant="ash", alpha=0.3),
    GradPCA(aggregation="sum"),
    GradPCA(layers=("3",)),
    GradPCA(layers=("0", "3"), aggregation="vector"),
]
DETECTORS = [("detector", method) for method in [*sg.detectors.names(), *VARIANTS]]
ADAPTERS = [("adapter", name) for name in sg.adapters.names()]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def over(methods):
    ids = [f"{role}-{method}" for role, method in methods]
    return pytest.mark.parametrize("method", methods, ids=ids)


def fitted(method, setting, model=None, held_out=None):
    role, choice = method
    options = {"detector": "mahalanobis", role: choice, **setting.options()}
    model = setting.model() if model is None else model
    guard = sg.Guard(model, **options, false_alarms=0.2, batch_size=8, device=DEVICE)
    return guard.fit(setting.data(80) if held_out is None else held_out)


@cache
def home(method):
    """The first setting that the method accepts, and a guard fitted there."""
    for setting in SETTINGS:
        try:
            return setting, fitted(method, setting)
        except sg.UnsoundError:
            continue
    raise AssertionError(f"{method} accepts no model")


def guard_for(method):
    setting, guard = home(method)
    return setting, copy.deepcopy(guard)


def shifted(setting, rows, seed):
    data = setting.data(rows, seed)
    return data if setting.is_text else 0.5 * data + 1


def snapshot(model):
    return (
        {name: tensor.tolist() for name, tensor in model.state_dict().items()},
        [(p.requires_grad, p.grad is None, p.stride()) for p in model.parameters()],
        [
            (type(x), x.training, len(x._forward_hooks), len(x._forward_pre_hooks), set(vars(x)))
            for x in model.modules()
        ],
    )


@over(DETECTORS + ADAPTERS)
def test_the_model_is_left_as_found(method):
    setting, _ = home(method)
    model, data = setting.model().train(), shifted(setting, 16, seed=1)
    before, data_before, random = snapshot(model), copy.deepcopy(data), torch.get_rng_state()
    fitted(method, setting, model)(data)
    assert snapshot(model) == before
    assert torch.equal(torch.get_rng_state(), random)
    assert data == data_before if setting.is_text else torch.equal(data, data_before)


@over(DETECTORS)
def test_a_verdict_depends_on_its_row_alone(method):
    setting, guard = guard_for(method)
    data = setting.data(8, seed=1)
    together = guard(data)
    with ThreadPoolExecutor(4) as pool:
        alone = list(pool.map(guard, [data[row : row + 1] for row in range(8)]))
    for row, verdict in enumerate(alone):
        assert_same_verdicts(verdict, together, slice(row, row + 1), tolerance=2e-3)


@over(DETECTORS + ADAPTERS)
def test_a_bad_row_is_flagged_and_enters_nothing(method):
    setting, clean = guard_for(method)
    with pytest.warns(UserWarning, match="1 unusable"):
        dirty = fitted(method, setting, held_out=setting.with_bad_row(setting.data(80), 80))
    for seed in (1, 2):
        data = shifted(setting, 7, seed)
        verdict = dirty(setting.with_bad_row(data, 3))
        assert [bool(error) for error in verdict.error] == [row == 3 for row in range(8)]
        assert verdict.unknown[3]
        assert_same_verdicts(clean(data), verdict, torch.arange(8) != 3)


@over(DETECTORS + ADAPTERS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_grad_modes_change_nothing(method, mode):
    setting, plain = guard_for(method)
    with mode():
        guard = fitted(method, setting)
        first = guard(shifted(setting, 8, seed=1))
    assert_same_verdicts(plain(shifted(setting, 8, seed=1)), first)
    assert_same_verdicts(plain(shifted(setting, 8, seed=2)), guard(shifted(setting, 8, seed=2)))


@over(DETECTORS + ADAPTERS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_models(method, dtype):
    setting, _ = home(method)
    verdict = fitted(method, setting, setting.model().to(dtype))(setting.data(16, seed=1))
    assert not any(verdict.error)
    assert verdict.score.dtype == torch.float32 and verdict.score.isfinite().all()


@over(DETECTORS + ADAPTERS)
def test_no_row_and_one_row(method):
    setting, guard = guard_for(method)
    data = setting.data(1, seed=1)
    assert guard(data[:0]).score.shape == (0,)
    try:
        verdict = guard(data)
    except sg.UnsoundError as refusal:
        assert method[0] == "adapter" and "row" in str(refusal)
    else:
        assert verdict.error == [None] and verdict.score.isfinite().all()


@over(DETECTORS + ADAPTERS)
def test_missing_classes_and_fewer_rows_than_dimensions(method):
    setting, _ = home(method)
    held_out = setting.data(24)
    if not setting.is_text:
        data, labels = images(100)
        held_out = data[labels < 2][:24], labels[labels < 2][:24]
    verdict = fitted(method, setting, held_out=held_out)(setting.data(8, seed=1))
    assert verdict.score.isfinite().all()


@over(DETECTORS + ADAPTERS)
@pytest.mark.parametrize("setting", SETTINGS[:3], ids=lambda setting: setting.kind)
def test_a_method_works_or_is_refused_by_name(method, setting):
    choice = method[1]
    if getattr(choice, "layers", None) and setting.kind != "cnn":
        with pytest.raises(sg.ShiftguardError, match="no layer"):
            fitted(method, setting)
        return
    try:
        verdict = fitted(method, setting)(setting.data(8, seed=1))
    except sg.UnsoundError as refusal:
        assert getattr(choice, "name", choice).split("-")[0] in str(refusal).lower()
    else:
        assert not any(verdict.error) and verdict.score.isfinite().all()


@over(DETECTORS + ADAPTERS)
def test_saving_in_mid_stream_changes_nothing(method, tmp_path):
    setting, guard = guard_for(method)
    guard(shifted(setting, 24, seed=1))
    guard.save(tmp_path / "guard", stream=True)
    loaded = sg.load(tmp_path / "guard", setting.model(), device=DEVICE)
    pickled = pickle.loads(pickle.dumps(guard))
    data = shifted(setting, 16, seed=2)
    expected = guard(data)
    for other in (loaded, pickled):
        verdict = other(data)
        assert_same_verdicts(expected, verdict, tolerance=1e-6)
        assert torch.equal(expected.calibrated, verdict.calibrated)


@over(ADAPTERS)
def test_reset_equals_a_new_object(method):
    (setting, used), (_, new) = guard_for(method), guard_for(method)
    used(shifted(setting, 24, seed=1))
    used.reset()
    data = shifted(setting, 16, seed=2)
    assert_same_verdicts(new(data), used(data), tolerance=1e-6)


@over(ADAPTERS)
def test_a_frozen_adapter_does_not_learn(method):
    setting, guard = guard_for(method)
    guard(shifted(setting, 24, seed=1))
    guard.adapter.frozen = True
    data = shifted(setting, 8, seed=2)
    before = guard(data)
    guard(shifted(setting, 16, seed=3))
    assert_same_verdicts(before, guard(data), tolerance=1e-6)


def live_tensor_bytes():
    gc.collect()
    return sum(x.nbytes for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter))


@over([("detector", "auto"), *ADAPTERS])
def test_memory_does_not_grow_with_the_stream(method, monkeypatch):
    monkeypatch.setattr("shiftguard.drift.monitor.HISTORY", 8)
    monkeypatch.setattr("shiftguard.drift.repeats.WINDOW", 8)
    monkeypatch.setattr("shiftguard.adapters.auto.episode.WINDOW", 32)
    setting, guard = guard_for(method)
    data = shifted(setting, 64, seed=1)
    for _ in range(6 if method[1] == "auto" else 2):  # until the windows of recent rows are full
        guard(data)
    before = live_tensor_bytes()
    guard(data)
    assert live_tensor_bytes() <= before + 512


def test_threads_share_an_adapter_without_losing_updates():
    guard = sg.Guard(image_model(), detector=None, adapter="neo")
    batches = images(160)[0].split(4)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(guard, batches))
    assert guard.adapter.state["rows"] == 160
