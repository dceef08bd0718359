"""What adapters cost in time and memory, beside the code that one would write by hand."""

import copy
import gc
import math
import statistics
import time
from functools import partial
from itertools import cycle

import psutil
import timm
import torch
from streams import PHOTOS, Images, module, normal_images, normalised, pixels
from torch import nn

import shiftguard as sg
from shiftguard.adapters import Cotta, Foa, Memo, Nctta, Tent
from shiftguard.models.accelerate.accelerator import hurry

from common import RESNET_18, VIT_TINY, race, seconds, show, timm_model

ROWS = 32
# Fewer views and candidates change the time that these take, and not what they keep.
QUICK = {"cotta": Cotta(augmentations=1), "memo": Memo(augmentations=1), "foa": Foa(population=2)}
NAMES = sg.adapters.names()


def entropy(logits):
    return -(logits.softmax(1) * logits.log_softmax(1)).sum(1)


def by_hand(model):
    """A forward and a backward pass over the norm parameters, and a step."""
    model = copy.deepcopy(model).requires_grad_(False)
    norms = [x for x in model.modules() if isinstance(x, nn.BatchNorm2d | nn.LayerNorm)]
    parameters = [p for layer in norms for p in layer.train().requires_grad_().parameters()]
    optimiser = torch.optim.SGD(parameters, 1e-9, 0.9)

    @torch.enable_grad()
    def step(x):
        optimiser.zero_grad()
        entropy(model(x)).mean().backward()
        optimiser.step()

    return step


def neo_overhead(name):
    """A race cannot resolve 1%, so this times the model from inside the adapted call."""
    model, x, inside = timm_model(name), torch.randn(ROWS, 3, 224, 224), []
    model.register_forward_pre_hook(lambda *_: inside.append(-time.perf_counter()))
    model.register_forward_hook(lambda *_: inside.append(time.perf_counter()))
    adapted, shares = sg.adapt(model, "neo"), []
    for _ in range(4):
        inside.clear()
        start = time.perf_counter()
        adapted(x)
        shares.append((time.perf_counter() - start) / sum(inside) - 1)
    return [name, f"{sorted(shares[1:])[1]:.2%}"]


def neo(data):
    header = ["Model", "Time outside the forward pass (target: at most 1%)"]
    show(f"NEO, batches of {ROWS}", header, map(neo_overhead, (RESNET_18, VIT_TINY)))


def step_times(name, filtered):
    model, x = timm_model(name), torch.randn(ROWS, 3, 224, 224)
    # The rate is tiny, so that the filter keeps the same rows in every round.
    adapters = {"tent": Tent(lr=1e-9), "nctta, all rows kept": Nctta(lr=1e-9, entropy_limit=1)}
    if filtered:
        kept = ROWS // 4 - 1
        with torch.no_grad():
            limit = entropy(model(x)).sort().values[kept - 1 : kept + 1].mean() / math.log(1000)
        adapters[f"nctta, {kept} rows kept"] = Nctta(lr=1e-9, entropy_limit=float(limit))
    steps = {title: sg.adapt(model, adapter) for title, adapter in adapters.items()}
    if filtered:
        list(steps.values())[-1](x)  # it takes two batches to see that the filter keeps few
    steps = {"by hand": by_hand(model), **steps}
    times = race({title: lambda step=step: step(x) for title, step in steps.items()}, repeats=3)
    return [
        [name, title, f"{seconds:.2f}", f"{seconds / times['by hand']:.2f}"]
        for title, seconds in times.items()
    ]


def steps(data):
    title = f"One step on {ROWS} images (targets: at most 1.1, and 0.71 with few rows kept)"
    rows = step_times(RESNET_18, False) + step_times(VIT_TINY, True)
    show(title, ["Model", "Step", "Seconds", "Relative"], rows)


def tensor_bytes():
    gc.collect()
    tensors = (x for x in gc.get_objects() if type(x) in (torch.Tensor, nn.Parameter))
    storages = (x.untyped_storage() for x in tensors)
    return sum({x.data_ptr(): x.nbytes() for x in storages}.values())


def held(model, adapter):
    """What the adapter holds after a batch, as a multiple of the model's parameters."""
    x = torch.randn(2, 3, 224, 224)
    guard = sg.Guard(model, detector=None, adapter=QUICK.get(adapter, adapter))
    before = tensor_bytes()
    try:
        guard.fit(torch.randn(20, 3, 224, 224) if adapter == "auto" else x)(x)
    except sg.UnsoundError:
        return "refused"
    with_adapter = tensor_bytes()
    guard = guard.without_adapter()  # which frees the adapter
    size = sum(p.nbytes for p in model.parameters())
    remainder = tensor_bytes()
    return f"{(with_adapter - remainder) / size:.2f} + {(remainder - before) / size:.2f}"


def copies(data):
    models = [timm_model(RESNET_18), timm_model(VIT_TINY)]
    rows = ([name, *(held(model, name) for model in models)] for name in NAMES)
    title = "Memory held by the adapter + by the guard, in model sizes"
    show(title, ["Adapter", RESNET_18, VIT_TINY], rows)


def growth(name):
    if name == "foa":
        sizes = {"img_size": 8, "patch_size": 4, "embed_dim": 12, "depth": 1, "num_classes": 4}
        model = timm.create_model("vit_tiny_patch16_224", **sizes)
    else:
        stem = nn.Conv2d(3, 4, 3, 2), nn.BatchNorm2d(4), nn.Flatten()
        model = nn.Sequential(*stem, nn.Linear(36, 4))
        model[-1].weight.data *= 10  # confident enough to pass the filters
    adapted = sg.adapt(model, QUICK.get(name, name), held_out=torch.randn(32, 3, 8, 8))
    readings = []
    for batches in (200, 2000):
        for _ in range(batches):
            adapted(torch.randn(1 if name == "memo" else 8, 3, 8, 8))
        readings.append((tensor_bytes(), psutil.Process().memory_info().rss))
    (tensors, resident), (tensors_after, resident_after) = readings
    return [name, tensors_after - tensors, f"{(resident_after - resident) / 2**20:.1f}"]


def memory(data):
    header = ["Adapter", "Tensors, bytes", "Process, MiB"]
    show("Growth over 2,000 batches, after the first 200", header, map(growth, NAMES))


def _auto(data, name):
    def noisy(rows):
        return rows + 0.7 * torch.randn_like(rows)

    clean = normalised(name, pixels(data, normal_images(name))[0][:200])
    photos = normalised(name, pixels(data, Images(PHOTOS))[0])
    guard = sg.Guard(module(data, name), adapter="auto").fit(clean).warm_up(clean[:8])
    plain = guard.without_adapter()
    for size, rows in ((64, 128), (1, 64)):
        guard.reset()
        for used in (guard, plain):
            used(clean[:size])
        calls, usual = [], []
        for turn, batch in enumerate(cycle(photos[: len(photos) // size * size].split(size))):
            batch = noisy(batch)
            calls.append(seconds(partial(guard, batch)))
            usual += [seconds(partial(plain, batch))] if turn % 4 == 0 else []
            if guard.adapter.episode and guard.adapter.episode.settled:
                break
        learning = torch.tensor(calls) / statistics.median(usual)
        batches = noisy(photos[:rows]).split(size)
        with hurry():  # which a longer stream would reach by itself
            list(map(guard, batches[:4]))
        frozen = race(
            {x: partial(lambda x, rows: list(map(x, rows)), x, batches) for x in (guard, plain)}, 3
        )
        ratios = (
            learning.median(),
            learning.quantile(0.99),
            learning.max(),
            frozen[guard] / frozen[plain],
        )
        yield name, size, size * len(calls), *(f"{x:.2f}" for x in ratios)


def auto(data):
    rows = [row for name in ("ResNet-18", "ViT-Tiny") for row in _auto(data, name)]
    header = [
        "Model",
        "Batch",
        "Rows until frozen",
        "Median",
        "99th percentile",
        "Slowest",
        "Frozen",
    ]
    show("A call with `auto` under noise, over one without an adapter", header, rows)


PARTS = {"auto": auto, "neo": neo, "steps": steps, "copies": copies, "stream-memory": memory}
