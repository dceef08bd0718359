"""A preprocessing gives the same tensors at each call, and after a guard is loaded."""

import random

import numpy as np
import pandas as pd
import pytest
import timm
import tokenizers
import torch
import transformers as hf
from loading.zoo import MIXED, WORDS, assert_close, build, logits_of, over_windows, signals
from torchvision import transforms
from torchvision.transforms import v2

import shiftguard as sg

from helpers import (
    FOREIGN,
    as_picture,
    assert_same_verdicts,
    image_model,
    images,
    picture_transform,
    text_model,
    texts,
    tokenizer,
)

PICTURES = list(map(as_picture, images(4)[0]))
PLAIN = picture_transform()
OWN_GENERATOR = np.random.default_rng(0)


def generators():
    return random.getstate(), np.random.get_state()[1:3][1], torch.get_rng_state().tolist()


@pytest.mark.parametrize(
    "first",
    [
        transforms.RandomResizedCrop(16),
        transforms.RandomHorizontalFlip(),
        v2.RandomApply([v2.Grayscale(3)], p=1e-4),
        lambda x: x.rotate(90) if random.random() < 1e-4 else x,
        lambda x: x.rotate(90) if np.random.rand() < 1e-4 else x,
        lambda x: x.rotate(90) if random.random() > 0.9999 else x,
        lambda x: x.rotate(90) if np.random.uniform() > 0.9999 else x,
        lambda x: x.rotate(90) if torch.randint(10_000, ()) == 7 else x,
        lambda x: x.rotate(90) if np.random.normal() < -4 or random.gauss() < 1 else x,
        transforms.RandomApply([transforms.Grayscale(3)], p=1e-4),
        transforms.RandomGrayscale(p=0.9999),
        lambda x: x.rotate(OWN_GENERATOR.integers(90)),
        timm.data.create_transform(16, is_training=True).transforms[0],
    ],
)
def test_a_random_transform_is_refused(first):
    model, before = image_model(), generators()
    with pytest.raises(sg.ShiftguardError, match="preprocess is random"):
        sg.Guard(model, preprocess=transforms.Compose([first, PLAIN]))
    assert generators() == before


@pytest.mark.parametrize(
    "first",
    [
        transforms.RandomHorizontalFlip(p=0),
        v2.RandomApply([v2.Grayscale(3)], p=1),
        lambda x: x.rotate(90) if random.random() < 1 else x,
    ],
)
def test_a_step_that_is_always_or_never_taken_is_not_random(first):
    model, transform, before = image_model(), transforms.Compose([first, PLAIN]), generators()
    guard = sg.Guard(model, preprocess=transform, detector=None)
    assert generators() == before
    expected = model(torch.stack(list(map(transform, PICTURES)))).detach()
    assert_close(guard(PICTURES).logits, expected)


def test_a_random_text_function_is_refused():
    with pytest.raises(sg.ShiftguardError, match="preprocess is random"):
        sg.Guard(torch.nn.Linear(2, 2), preprocess=lambda x: torch.rand(len(x), 2) + len(x[0]))


def byte_pairs(dropout=None):
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator([*WORDS, "query: "] * 2, 400, special_tokens=["<pad>", "<task>"])
    backend = tokenizers.Tokenizer.from_str(backend.to_str())
    backend.model.dropout = dropout
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>")


def test_a_tokenizers_dropout_is_turned_off():
    model, words = build("bert", vocab_size=400), byte_pairs(0.5)
    expected = signals(model, preprocess=byte_pairs()).logits
    assert torch.equal(signals(model, preprocess=words).logits, expected)
    assert words.backend_tokenizer.model.dropout == 0.5


def resized(size=(16, 16), resample=2, mean=0.5):
    return lambda x: transforms.functional.to_tensor(x.resize(size, resample)) - mean


@pytest.mark.parametrize(
    "other",
    [resized((18, 18)), resized(resample=0), resized(mean=0.485), lambda x: resized()(x).flip(0)],
)
def test_another_image_function_is_noticed(other, tmp_path):
    guard = sg.Guard(image_model(), preprocess=resized(), detector=None)
    guard.save(tmp_path)
    again = sg.load(tmp_path, image_model(), preprocess=resized())
    assert_same_verdicts(again(PICTURES), guard(PICTURES))
    with pytest.raises(sg.ShiftguardError, match="other tensors"):
        sg.load(tmp_path, image_model(), preprocess=other)


def test_a_preprocessing_that_the_guard_holds_is_compared_too(tmp_path):
    sg.Guard(image_model(), preprocess=PLAIN, detector=None, fast_decoding=True).save(tmp_path)
    assert sg.load(tmp_path, image_model(), preprocess=PLAIN).model.modality.draft
    with pytest.raises(sg.ShiftguardError, match="Leave it out"):
        sg.load(tmp_path, image_model(), preprocess=resized())


def test_another_tokenizer_or_text_function_is_noticed(tmp_path):
    def function(limit):
        return lambda x: tokenizer(limit)(x, padding=True, truncation=True, return_tensors="pt")

    larger = tokenizer()
    larger.add_tokens(["omega"])
    for own, others in ((tokenizer(), [tokenizer(12), larger]), (function(16), [function(12)])):
        guard = sg.Guard(text_model(), preprocess=own, prefix="alpha ", detector=None)
        guard.save(tmp_path)
        assert_same_verdicts(sg.load(tmp_path, text_model(), preprocess=own)(MIXED), guard(MIXED))
        for other in others:
            with pytest.raises(sg.ShiftguardError, match="other tensors"):
                sg.load(tmp_path, text_model(), preprocess=other)


def test_a_prefix_starts_every_window_and_is_saved(tmp_path):
    model, words = build("bert"), tokenizer()
    sg.Guard(model, preprocess=words, prefix="alpha beta ", detector=None).save(tmp_path)
    logits = logits_of(model, words)
    expected = over_windows(lambda x: logits(f"alpha beta {x}"), room=12, repeated=4)
    assert_close(sg.load(tmp_path, model)(MIXED).logits, expected)


@pytest.mark.parametrize("prefix", ["query: ", "query", "<task> "])
def test_a_prefix_is_tokenised_with_its_text(prefix):
    model, words = build("bert", vocab_size=400), byte_pairs()
    rows = ["cat dog", "red"]
    expected = torch.stack([logits_of(model, words)(prefix + row) for row in rows]).detach()
    assert_close(signals(model, rows, preprocess=words, prefix=prefix).logits, expected)


def test_a_prefix_that_cannot_be_used_is_refused():
    with pytest.raises(sg.ShiftguardError, match="shorter prefix"):
        sg.Guard(text_model(), preprocess=tokenizer(), prefix="cat " * 14)
    with pytest.raises(sg.ShiftguardError, match="no tokenizer"):
        sg.Guard(image_model(), preprocess=PLAIN, prefix="query: ")


@pytest.mark.parametrize("kind", ["bert", "xlnet"])
def test_offsets_refer_to_the_users_text(kind):
    options = {"preprocess": tokenizer(), "prefix": "cat dog ", "detector": "ap-ood"}
    guard = sg.Guard(build(kind), **options).fit(texts(200)[0])
    rows = [" ".join(FOREIGN), " ".join([*WORDS[:27], *FOREIGN])]
    for row, tokens in zip(rows, guard(rows).explanation, strict=True):
        assert tokens[0]["text"] in FOREIGN
        assert all(row[x["start"] : x["end"]] == x["text"] in row.split() for x in tokens)


def test_missing_and_broken_texts_are_rows_with_an_error():
    guard = sg.Guard(text_model(), preprocess=tokenizer(), detector=None)
    verdict = guard(["cat", pd.NA, None, float("nan"), pd.NaT, "\ud800", "red"])
    assert verdict.error == [None, *["no text"] * 4, "the text is not valid Unicode", None]
    assert guard(pd.Series(["cat", None], dtype="string")).error == [None, "no text"]
