"""The one tensor function from a ready batch to the verdict's columns."""

import pytest
import timm
import torch

import shiftguard as sg
from shiftguard.guard.step import step

from helpers import blobs, image_model, images, text_model, texts, tokenizer

LONG = " ".join(["cat dog red"] * 12)


def vectors():
    features, labels, head = blobs(300)
    return sg.Guard(head).fit((features, labels)), blobs(5, seed=1)[0]


def pictures(model):
    return sg.Guard(model).fit(images(200)[0]), images(5, seed=1)[0]


def words(kind, normal):
    guard = sg.Guard(text_model(kind), preprocess=tokenizer()).fit(normal)
    return guard, [*texts(4, seed=1)[0], LONG]


GUARDS = {
    "vectors": vectors,
    "cnn": lambda: pictures(image_model()),
    "vit": lambda: pictures(image_model("vit")),
    "a thousand classes": lambda: pictures(timm.create_model("test_resnet").eval()),
    "text classifier": lambda: words("classifier", texts(200)[0]),
    "probe": lambda: words("encoder", texts(200)),
    "unlabelled texts": lambda: words("encoder", texts(200)[0]),
}


@pytest.mark.parametrize("name", GUARDS)
@torch.no_grad()
def test_the_default_guard_compiles_as_one_graph(name):
    guard, rows = GUARDS[name]()
    inputs, expected = guard.model.modality.prepare(rows)[0], guard(rows)
    guard.model.run(inputs, guard.fitted.needs(guard.model))  # the plain module gets its taps
    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend="eager")
    columns = compiled(guard.model, guard.fitted, inputs)[1]
    for column in ("score", "p_value", "unknown", *(["logits", "label"] * bool(guard.classes))):
        torch.testing.assert_close(columns[column], getattr(expected, column), rtol=1e-3, atol=1e-3)
    assert len(columns["observed"]) == 5
