"""AP-OOD's training step against its matrix products, its fit, and its share of scoring."""

from itertools import repeat

import torch
from text_settings import T5, cut

import shiftguard as sg
from shiftguard.core.signals import Ragged
from shiftguard.data import open_data
from shiftguard.detectors.ap_ood.heads import AttentionHeads
from shiftguard.detectors.ap_ood.training import Recipe, train
from shiftguard.guard.extraction import prepared_batches

from common import race, seconds, show, table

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

    taken = race({"step": steps, "products": products}, repeats=3 if rows > 64 else 15)
    times = [f"{1000 * x / STEPS:.0f} ms" for x in taken.values()]
    return [rows, queries, *times, f"{taken['step'] / taken['products']:.2f}"]


def training_step(data):
    rows = [step_against_products(*shape) for shape in ((32, 1), (64, 4), (512, 4))]
    header = ["Rows", "Queries", "Step", "Its two matrix products", "Ratio"]
    show(f"A training step, {TOKENS} tokens a row", header, rows)


def articles(data):
    return cut(table(data, "text/xsum")["text"], TOKENS - 1)  # and the end token


def fitting(data):
    texts = articles(data)[:1500]
    taken = seconds(lambda: sg.Guard(T5, detector="ap-ood").fit(texts))
    row = [len(texts), TOKENS, f"{taken:.0f}"]
    show("Loading t5-small and fitting", ["Texts", "Tokens", "Seconds"], [row])


def scoring(data):
    texts = articles(data)
    guard = sg.Guard(T5, detector="ap-ood").fit(texts[:90])
    model, detector = guard.model, guard.detector
    inputs = next(prepared_batches(model, open_data(texts[90:122], "text"), 32)).inputs
    needs = detector.needs(model)
    signals = model(inputs, needs)
    taken = race(
        {
            "The encoder": lambda: model(inputs),
            "The encoder, token states and ap-ood": lambda: detector(model(inputs, needs)),
            "ap-ood alone": lambda: detector(signals),
        },
        repeats=7,
    )
    rows = [[k, f"{1000 * x:.0f} ms", f"{x / taken['The encoder']:.1%}"] for k, x in taken.items()]
    show(f"Scoring 32 texts of {TOKENS} tokens", ["", "Time", "Of the encoder's"], rows)


PARTS = {"ap-ood-step": training_step, "ap-ood-fit": fitting, "ap-ood-scoring": scoring}
