"""The guard on a GPU, beside tuned scripts. Weights are random and files generated: no download."""

import argparse
import copy
import os
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import timm
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

import shiftguard as sg

from common import race, show

IMAGE_MODELS = ("resnet50", "vit_base_patch16_224")
WORKERS, BATCH, WORDS = min(14, os.cpu_count()), 256, 5000


def write_photos(folder, count, random):
    """About ImageNet's sizes and bytes, and hardly two of one size."""
    (folder / "photos").mkdir()
    for number in range(count):
        size = random.integers(300, 600), random.integers(250, 500)
        coarse = Image.fromarray(random.integers(256, size=(6, 8, 3), dtype=np.uint8))
        pixels = np.asarray(coarse.resize(size)) + random.normal(0, 12, (*size[::-1], 1))
        photo = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
        photo.save(folder / f"photos/{number}.jpg", quality=90)


def line(title, rows, script, guard, repeats):
    theirs, ours = race({"script": script, "guard": guard}, repeats).values()
    return [title, f"{rows / theirs:,.0f}", f"{rows / ours:,.0f}", f"{theirs / ours:.2f}"]


def images(name, folder, device, repeats):
    model = timm.create_model(name, num_classes=1000).eval().to(device)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    files, last = (
        sorted(folder.glob("*/*")),
        copy.deepcopy(model).to(memory_format=torch.channels_last),
    )
    options = {"num_workers": WORKERS, "pin_memory": device == "cuda", "persistent_workers": True}
    loader = DataLoader(ImageFolder(folder, transform), 64, **options)

    def script():
        with torch.autocast(device, torch.bfloat16):
            scores = [-last(x.to(device, non_blocking=True)).logsumexp(1) for x, _ in loader]
        return torch.cat(scores).cpu()

    guard = sg.Guard(model, precision="bfloat16", batch_size=BATCH)
    yield line(f"{name}: fit", len(files), script, partial(guard.fit, files), repeats)
    yield line(f"{name}: files to verdicts", len(files), script, partial(guard, files), repeats)
    rows = torch.stack([loader.dataset[at][0] for at in range(64)])[:, None].to(device)
    single = sg.Guard(model).fit(files[:512]).warm_up(rows[0])
    bare, ours = (
        lambda run=run: list(map(run, rows)) for run in (lambda x: model(x).cpu(), single)
    )
    yield line(f"{name}: one row, float32 ({single.runtime})", len(rows), bare, ours, repeats)


def text(count, device, random, repeats, **sizes):
    words = Tokenizer(models.WordLevel({f"w{at}": at for at in range(WORDS)}, "w1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w0", model_max_length=512
    )
    config = transformers.DistilBertConfig(vocab_size=WORDS, **sizes)
    model = transformers.DistilBertForSequenceClassification(config).eval().to(device).bfloat16()
    lengths = random.lognormal(3.5, 1, count).clip(3, 400).astype(int)
    rows = [" ".join(f"w{x}" for x in random.integers(2, WORDS, length)) for length in lengths]

    def script():
        batches = (tokenizer(x, padding=True, return_tensors="pt") for x in DataLoader(rows, 64))
        logits = [
            model(x.input_ids.to(device), x.attention_mask.to(device)).logits for x in batches
        ]
        return -torch.cat(logits).logsumexp(1).cpu()

    guard = sg.Guard(model, preprocess=tokenizer, batch_size=BATCH).fit(rows[:1000])
    return line("DistilBERT: mixed lengths", count, script, partial(guard, rows), repeats)


@torch.no_grad()
def table(device, rows, image_models=IMAGE_MODELS, repeats=2, **text_sizes):
    random = np.random.default_rng(0)
    with TemporaryDirectory() as folder:
        write_photos(Path(folder), rows, random)
        lines = [x for name in image_models for x in images(name, Path(folder), device, repeats)]
    return [*lines, text(rows, device, random, repeats, **text_sizes)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--rows", type=int, default=8192)
    given = parser.parse_args()
    header = ["", "Script, rows a second", "Guard", "Times faster"]
    show(f"On {given.device}", header, table(given.device, given.rows))
