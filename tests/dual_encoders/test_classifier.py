"""A CLIP or SigLIP model with class names, against transformers' own forward pass."""

import copy
import gc
import weakref

import pytest
import torch
import transformers as hf
from dual_encoders.towers import (
    KINDS,
    NAMES,
    PROMPT,
    dual_encoder,
    image_processor,
    own_output,
    pictures,
    processor,
    saved,
)
from torch.nn import functional as F

import shiftguard as sg
from shiftguard.models import zero_shot

from helpers import assert_same_verdicts, image_model, images, tokenizer

TEXTS = [PROMPT.format(name) for name in NAMES]
SHOWN = pictures(5, seed=1)


def guard_of(kind="CLIP", model=None, **options):
    options = {"classes": NAMES, "prompts": PROMPT, "preprocess": processor(kind)} | options
    return sg.Guard(model or dual_encoder(kind), **options)


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_the_logits_are_transformers_own(kind, tmp_path):
    shown = [*SHOWN, SHOWN[0].resize((40, 12))]
    expected = own_output(kind, TEXTS, shown).logits_per_image
    folder = saved(tmp_path, kind)
    for guard in (
        guard_of(kind, detector=None),
        sg.Guard(folder, classes=NAMES, prompts=PROMPT, detector=None),
        sg.Guard(
            hf.AutoModel.from_pretrained(folder), classes=NAMES, prompts=PROMPT, detector=None
        ),
    ):
        verdict = guard(shown)
        assert_close(verdict.logits, expected)
        assert verdict.label_name == [NAMES[x] for x in expected.argmax(1)]


def test_the_default_prompt_is_that_of_transformers_pipeline():
    words = tokenizer()
    words.add_tokens(["This", "photo", "."])
    model, both = dual_encoder(), hf.CLIPProcessor(image_processor(), words)
    pipeline = hf.pipeline(
        "zero-shot-image-classification", model, tokenizer=words, image_processor=image_processor()
    )
    expected = {x["label"]: x["score"] for x in pipeline(SHOWN[0], candidate_labels=NAMES)}
    verdict = sg.Guard(model, classes=NAMES, preprocess=both, detector=None)(SHOWN[:1])
    assert_close(verdict.logits[0].softmax(0), torch.tensor([expected[x] for x in NAMES]))


@pytest.mark.parametrize("kind", ["CLIP", "Siglip"])
def test_several_prompts_are_averaged_at_unit_length(kind):
    prompts = [PROMPT, "gamma delta eta {}", "{} {}"]
    outputs = [own_output(kind, [x.replace("{}", y) for y in NAMES], SHOWN) for x in prompts]
    concepts = F.normalize(sum(x.text_embeds for x in outputs))
    expected = torch.e**3 * outputs[0].image_embeds @ concepts.T - 7 * (kind == "Siglip")
    assert_close(guard_of(kind, prompts=prompts, detector=None)(SHOWN).logits, expected)


@pytest.mark.parametrize("kind", ["CLIP", "Siglip"])
def test_a_model_that_returns_tuples(kind):
    model = dual_encoder(kind)
    model.config.return_dict = False
    verdict = guard_of(kind, model, detector=None)(SHOWN)
    assert_close(verdict.logits, own_output(kind, TEXTS, SHOWN).logits_per_image)


def test_braces_stay_text():
    names, prompt = ["cat {}", "{0} dog", "{fish"], "{x} alpha {}"
    texts = ["{x} alpha cat {}", "{x} alpha {0} dog", "{x} alpha {fish"]
    verdict = guard_of(classes=names, prompts=prompt, detector=None)(SHOWN)
    assert_close(verdict.logits, own_output("CLIP", texts, SHOWN).logits_per_image)


def test_a_name_does_not_depend_on_its_batch(monkeypatch):
    expected = guard_of(detector=None)(SHOWN)
    monkeypatch.setattr(zero_shot, "_TEXTS_AT_ONCE", 3)
    assert_same_verdicts(guard_of(detector=None)(SHOWN), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompts": "alpha"}, "has no {}"),
        ({"prompts": [PROMPT, "alpha {name}"]}, "has no {}"),
        ({"prompts": []}, "prompts is empty"),
        ({"classes": "cat,dog"}, "list of texts"),
        ({"classes": []}, "classes is empty"),
        ({"classes": ["cat"]}, "two classes or more"),
        ({"classes": ["cat", " "]}, "reads words"),
        ({"classes": [0, 1]}, "reads words"),
        ({"classes": ["cat", "dog", "cat"]}, "same text"),
        ({"classes": ["red dog", "red  dog"]}, "same text"),
        ({"classes": ["cat", "猫"]}, "knows nothing of the name '猫'"),
        ({"classes": ["cat", "dog " * 13]}, "17 tokens, and the model reads 16"),
        ({"negatives": ["goat", "cat"]}, "the negative 'cat'"),
        ({"negatives": "goat"}, "list of texts"),
        ({"negatives": ["goat"], "detector": "knn"}, "auto and mcm"),
        ({"negatives": ["goat"], "task": "multi-label"}, "exclude each other"),
        ({"classes": None}, "serve a zero-shot classifier"),
        ({"head": "probe"}, "serve a zero-shot classifier"),
        ({"classes": None, "prompts": None, "task": "classification"}, "only with classes="),
        ({"preprocess": image_processor()}, "without a tokenizer"),
        ({"classes": None, "prompts": None, "preprocess": tokenizer()}, "text encoder alone"),
        ({"model": image_model(), "preprocess": None}, "serve a zero-shot classifier"),
    ],
)
def test_what_would_be_wrong_is_refused(options, message):
    with pytest.raises(sg.ShiftguardError, match=message):
        guard_of(**options)


@pytest.mark.parametrize("package", ["sentencepiece", "protobuf"])
def test_a_missing_package_is_named_with_its_extra(package, tmp_path, monkeypatch):
    (saved(tmp_path, "Siglip") / "spiece.model").touch()
    monkeypatch.setattr(zero_shot, "find_spec", lambda name: not name.endswith(package))
    with pytest.raises(sg.ShiftguardError, match=rf"{package}.*\[zero-shot\]"):
        sg.Guard(tmp_path, classes=NAMES)


def test_only_the_image_tower_stays_and_the_model_is_left_as_found():
    model = dual_encoder().train()
    before = copy.deepcopy(model.state_dict())
    guard = guard_of(model=model).fit(pictures(100))
    assert model.training and model.state_dict().keys() == before.keys()
    assert all(torch.equal(x, before[name]) for name, x in model.state_dict().items())
    words = weakref.ref(model.text_model.embeddings.token_embedding.weight.untyped_storage())
    del model
    gc.collect()
    assert words() is None and not any(guard(SHOWN).error)


@pytest.mark.parametrize("kind", ["CLIP", "Siglip", "Siglip2"])
@pytest.mark.parametrize("precision", [None, "bfloat16"])
def test_a_loaded_guard_needs_no_tokenizer_and_runs_no_text(kind, precision, tmp_path, monkeypatch):
    folder = saved(tmp_path / "model", kind)
    guard = sg.Guard(folder, classes=NAMES, negatives=["goat"], precision=precision)
    guard.fit(pictures(100)).save(tmp_path / "guard")
    assert guard.model.module.head.weight.dtype == torch.float32
    for file in folder.glob("tokenizer*"):
        file.unlink()
    monkeypatch.delattr(getattr(hf, f"{kind}Model"), "get_text_features")
    loaded = sg.load(tmp_path / "guard")
    assert loaded.classes == NAMES
    assert_same_verdicts(loaded(SHOWN), guard(SHOWN), tolerance=1e-6)
    assert_same_verdicts(loaded.fit(pictures(100))(SHOWN), guard(SHOWN), tolerance=1e-6)


@pytest.mark.parametrize("part", ["text_model", "vision_model", "text_projection"])
def test_a_guard_refuses_other_weights(part, tmp_path):
    guard = guard_of().fit(pictures(100))
    guard.save(tmp_path)
    model = dual_encoder()
    assert_same_verdicts(sg.load(tmp_path, model, preprocess=processor())(SHOWN), guard(SHOWN))
    next(getattr(model, part).parameters()).data += 1
    with pytest.raises(sg.ShiftguardError, match="differ"):
        sg.load(tmp_path, model)


def test_a_tokenizer_alone_serves_a_model_that_takes_tensors():
    pixels = image_processor()(SHOWN, return_tensors="pt").pixel_values
    adapted = sg.adapt(dual_encoder(), "lame", classes=NAMES, preprocess=tokenizer())
    assert adapted(pixel_values=pixels).shape == adapted(pixels).shape == (5, 4)
    with pytest.raises(sg.ShiftguardError, match="Pass only the images"):
        adapted(pixel_values=pixels, input_ids=torch.ones(5, 3, dtype=torch.int64))
    verdict = guard_of(preprocess=tokenizer(), detector=None)(pixels)
    assert_close(verdict.logits, own_output("CLIP", TEXTS, SHOWN).logits_per_image)


def test_a_lora_adapter_applies_to_both_towers():
    import peft

    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(dual_encoder(), config).eval()
    expected = own_output("CLIP", TEXTS, SHOWN, model).logits_per_image
    assert not torch.allclose(expected, own_output("CLIP", TEXTS, SHOWN).logits_per_image)
    assert_close(guard_of(model=model, detector=None)(SHOWN).logits, expected)


@pytest.mark.parametrize("options", [{}, {"head": "probe"}, {"task": "embedding"}])
def test_without_zero_shot_it_is_an_image_encoder(options, tmp_path):
    folder, labels = saved(tmp_path / "model"), images(200)[1]
    guard = sg.Guard(folder, classes=NAMES if options else None, **options)
    guard.fit((pictures(200), [NAMES[x] for x in labels])).save(tmp_path / "guard")
    assert guard.model.probe and guard.classes == (NAMES if options else sorted(NAMES))
    expected = guard.model.probe(own_output("CLIP", TEXTS, SHOWN).image_embeds)
    assert_close(sg.load(tmp_path / "guard")(SHOWN).logits, expected)


def test_it_serves_as_a_second_encoder(tmp_path):
    options = {"preprocess": processor(), "classes": NAMES, "encoder": saved(tmp_path, "Siglip")}
    guard = sg.Guard(dual_encoder(), **options).fit(pictures(100))
    assert guard.model.encoder.width == 16 and guard(SHOWN).score.isfinite().all()


def test_labels_are_matched_by_name_and_never_by_a_wrong_number():
    shown = pictures(200)
    answers = guard_of(detector=None)(shown).label
    order = NAMES[::-1]  # a dataset numbers them in its own way
    names = [NAMES[x] for x in answers]
    data = {"image": shown, "label": [order.index(x) for x in names], "label_name": names}
    assert len(set(names)) > 1
    assert "100" in str(guard_of().fit(data).accuracy)
    reworded = data | {"label_name": [x.replace(names[0], "other") for x in names]}
    with pytest.raises(sg.ShiftguardError, match="list them in its order"):
        guard_of().fit(reworded)
    assert "100" in str(guard_of(classes=order).fit(reworded).accuracy)
    with pytest.raises(sg.ShiftguardError, match="'goat' matches none"):
        guard_of(negatives=["goat"]).fit((shown, ["goat", *names[1:]]))
