"""AP-OOD's training step against its matrix products, its fit, and its share of scoring."""

import time
from itertools import repeat

import torch
from text_settings import T5, cut

import shiftguard as sg
from shiftguard.data import open_data
from shiftguard.detectors.attention_heads import AttentionHeads
from shiftguard.detectors.attention_training import Recipe, train
from shiftguard.extraction import prepared_batches
from shiftguard.signals import Ragged

from common import arguments, race, show, table

WIDTH, TOKENS, STEPS = 512, 128, 3


def step_against_products(rows, queries):
    tokens = Ragged.from_padded(torch.randn(rows, TOKENS, WIDTH))
    weights = torch.randn(WIDTH, WIDTH) / WIDTH**0.5
    recipe = Recipe(1.0, queries, STEPS, rows, 0.01, 1.0)

    def steps():
        heads = AttentionHeads(weights.view(-1, queries, WIDTH).clone(), recipe.beta)
        train(heads, repeat(tokens), None, recipe)

    def products():
        for _ in range(STEPS):
            (tokens.values @ weights).T @ tokens.values

    seconds = race({"step": steps, "products": products}, repeats=3)
    times = [f"{1000 * x / STEPS:.0f} ms" for x in seconds.values()]
    return [rows, queries, *times, f"{seconds['step'] / seconds['products']:.2f}"]


def training_step(data):
    rows = [step_against_products(*shape) for shape in ((32, 1), (64, 4), (512, 4))]
    header = ["Rows", "Queries", "Step", "Its two matrix products", "Ratio"]
    show(f"A training step, {TOKENS} tokens a row", header, rows)


def articles(data):
    return cut(table(data, "text/xsum")["text"], TOKENS - 1)  # and the end token


def fitting(data):
    texts, start = articles(data)[:1500], time.perf_counter()
    sg.Guard(T5, detector="ap-ood").fit(texts)
    seconds = f"{time.perf_counter() - start:.0f} s"
    show(
        "Loading t5-small and fitting", ["Texts", "Tokens", "Time"], [[len(texts), TOKENS, seconds]]
    )


def scoring(data):
    texts = articles(data)
    guard = sg.Guard(T5, detector="ap-ood").fit(texts[:90])
    model, detector = guard.model, guard.detector
    inputs = next(prepared_batches(model, open_data(texts[90:122], "text"), 32)).inputs
    needs = detector.needs(model)
    signals = model(inputs, needs)
    seconds = race(
        {
            "The encoder": lambda: model(inputs),
            "The encoder, token states and ap-ood": lambda: detector(model(inputs, needs)),
            "ap-ood alone": lambda: detector(signals),
        },
        repeats=7,
    )
    rows = [
        [k, f"{1000 * x:.0f} ms", f"{x / seconds['The encoder']:.1%}"] for k, x in seconds.items()
    ]
    show(f"Scoring 32 texts of {TOKENS} tokens", ["", "Time", "Of the encoder's"], rows)


PARTS = {"step": training_step, "fit": fitting, "score": scoring}

if __name__ == "__main__":
    given = arguments(__doc__, PARTS)
    with torch.no_grad():
        for part in given.only:
            PARTS[part](given.data)
