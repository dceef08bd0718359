"""What the benchmarks share: the data folder, the CIFAR models, a cache and fair timing."""

import argparse
import os
import statistics
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet as pq
import timm
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F
from torchvision import transforms

from shiftguard.evaluation.stress.shifts import named_shifts
from shiftguard.models import load_model

CACHE = Path(__file__).parent / ".cache"
FOUR = ("gaussian_noise", "defocus_blur", "fog", "contrast")  # one of each family
RESNET_18 = "timm/resnet18.a1_in1k"
RESNET_50 = "timm/resnet50.a1_in1k"
VIT_TINY = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"
VIT_SMALL = "timm/vit_small_patch16_224.augreg_in21k_ft_in1k"
VIT_BASE = "timm/vit_base_patch16_224.augreg2_in21k_ft_in1k"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
CIFAR_TRANSFORM = transforms.Compose(
    [
        transforms.Resize(32),
        transforms.CenterCrop(32),
        transforms.ToTensor(),
        transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
)


def arguments(description, parts=()):
    """`parts` are the names of the tables that can be asked for one by one."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the folder that benchmarks/README.md lays out")
    if parts:
        parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    return parser.parse_args()


def run_parts(description, parts):
    """The command line of a benchmark whose tables are functions of the data folder."""
    given = arguments(description, parts)
    for name in given.only:
        torch.manual_seed(0)
        with torch.no_grad():
            parts[name](given.data)


def by_name(*parts):
    return {part.__name__.replace("_", "-"): part for part in parts}


def table(data, name, rows=slice(None)):
    """Rows of a Parquet file as a dict of columns, which shiftguard takes as data."""
    columns = pq.read_table(data / f"{name}.parquet").to_pydict()
    return {column: values[rows] for column, values in columns.items()}


def files(data, name, rows):
    return [image["bytes"] for image in table(data, name, rows)["image"]]


def timm_model(name):
    return timm.create_model(f"hf-hub:{name}", pretrained=True).eval()


def cached(name, compute):
    """Delete benchmarks/.cache to measure afresh."""
    path = CACHE / f"{name}.pt"
    if not path.exists():
        CACHE.mkdir(exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        torch.save(compute(), partial)
        partial.replace(path)
    return torch.load(path, weights_only=False)


def seconds(run):
    start = time.perf_counter()
    run()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def peak_bytes(process):
    """Waits for a process. Its own record of the peak would count its parent's memory too."""
    watched, peak = psutil.Process(process.pid), 0
    while process.poll() is None:
        peak = max(peak, watched.memory_info().rss)
        time.sleep(0.01)
    assert process.returncode == 0
    return peak


def race(runs, repeats=5):
    """Median seconds of each function. They take turns, so that noise falls on all alike."""
    times = {name: [] for name in runs}
    for _ in range(repeats + 1):
        for name, run in runs.items():
            times[name].append(seconds(run))
    return {name: statistics.median(taken[1:]) for name, taken in times.items()}


def show(title, header, rows):
    """A Markdown table."""
    print(f"\n### {title}\n")
    for cells in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def linear(weight, bias):
    head = nn.utils.skip_init(nn.Linear, *weight.shape[::-1])
    head.load_state_dict({"weight": weight, "bias": bias})
    return head


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, outputs // inputs, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.added = (outputs - inputs) // 2

    def forward(self, x):
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        if self.added:
            x = F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.added, self.added))
        return (x + y).relu()


class CifarResNet(nn.Module):
    """He et al. 2016, with the layer names of Yerlan Idelbayev's checkpoints."""

    def __init__(self, depth):
        super().__init__()

        def stage(inputs, outputs):
            rest = (Block(outputs, outputs) for _ in range((depth - 2) // 6 - 1))
            return nn.Sequential(Block(inputs, outputs), *rest)

        self.conv1, self.bn1 = nn.Conv2d(3, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16)
        self.layer1, self.layer2, self.layer3 = stage(16, 16), stage(16, 32), stage(32, 64)
        self.linear = nn.Linear(64, 10)

    def forward(self, x):
        x = self.layer3(self.layer2(self.layer1(self.bn1(self.conv1(x)).relu())))
        return self.linear(x.mean((2, 3)))


def cifar_resnet(data, depth=20):
    model = CifarResNet(depth)
    model.load_state_dict(load_file(data / f"models/cifar10_resnet{depth}.safetensors"))
    return model.eval()


def corrupted(model, columns, name, severity):
    """The images of a table as a tapped model takes them, each with its row number as the seed."""
    shift = named_shifts(model.modality, [name], severity)[name]
    rows = [shift.apply(image["bytes"], seed) for seed, image in enumerate(columns["image"])]
    return shift.finish(torch.stack(rows))


def cifar_pixels(data, dataset, corruption, rows=2000):
    """The first images of a data set, clean or at severity 3, as the CIFAR models' input."""

    def compute():
        model = load_model(cifar_resnet(data), preprocess=CIFAR_TRANSFORM)
        columns = table(data, dataset, slice(rows))
        if corruption == "clean":
            return torch.tensor(
                np.stack([model.modality.decode(x["bytes"]) for x in columns["image"]])
            )
        return corrupted(model, columns, corruption, 3)

    return cached(f"pixels-{dataset}-{corruption}-{rows}".replace("/", "_"), compute)


def shuffled(rows, seed):
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))]
