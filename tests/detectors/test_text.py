"""Token states, generators and explanations, through real models of every kind."""

import json

import pytest
import torch
import transformers as hf
from typer.testing import CliRunner

import shiftguard as sg
from shiftguard.cli import app
from shiftguard.core import store
from shiftguard.core.inputs import Inputs
from shiftguard.core.signals import Ragged
from shiftguard.core.stats.ranks import auroc
from shiftguard.data import open_data
from shiftguard.detectors import APOOD, Entropy, MeanPooled, Perplexity
from shiftguard.guard.extraction import extracted_batches
from shiftguard.modalities.text.explanation import as_text, top_tokens
from shiftguard.models import load_model

from helpers import assert_same_verdicts, image_model, images, text_model, texts, tokenizer

WRITTEN = 5
TEXTS = [*texts(5, seed=1)[0], "cat"]
LONG = " ".join(texts(8, seed=2)[0])


def model_of(kind):
    if kind != "bart":
        model = text_model(kind, **({"initializer_range": 0.5} if kind == "causal" else {}))
    else:
        sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 32}
        sizes = {f"{x}coder_{name}": size for x in ("en", "de") for name, size in sizes.items()}
        config = hf.BartConfig(
            vocab_size=48, d_model=16, max_position_embeddings=32, init_std=0.5, **sizes
        )
        torch.manual_seed(0)
        model = hf.BartForConditionalGeneration(config).eval()
        model.generation_config.forced_eos_token_id = None
    if model.can_generate():
        model.generation_config.eos_token_id = list(range(1, 48, 4))  # some outputs end early
    return model


def widened(model):
    """With more dimensions than words, a word that was never seen has a direction of its own."""
    model.config.hidden_size = 96
    model.config.initializer_range = model.config.init_std = 0.02
    return type(model)(model.config).eval()


def gathered(model, detector, data=TEXTS, window=16):
    tapped = load_model(model, preprocess=tokenizer(window))
    with torch.no_grad():
        (batch,) = extracted_batches(tapped, open_data(data, "text"), detector.needs(tapped), 64)
    return batch.signals


def rows_of(signals, detector):
    tokens = signals.ragged(detector.source.key)
    return tokens.values.split(tokens.lengths.tolist())


def ids_of(text):
    return tokenizer()(text, return_tensors="pt").input_ids


def guarded(kind, detector, rows=200, **data):
    guard = sg.Guard(model_of(kind), preprocess=tokenizer(), detector=detector)
    return guard.fit(texts(rows)[0], **data)


@pytest.mark.parametrize("kind", ["classifier", "encoder", "seq2seq", "bart", "causal"])
@pytest.mark.parametrize(("layer", "index"), [(None, -1), (0, 1)])
@torch.no_grad()
def test_input_states_are_the_models_own_without_padding(kind, layer, index):
    model, detector = model_of(kind), APOOD(layer=layer)
    body = model.get_encoder() if model.config.is_encoder_decoder else model.base_model
    index = 1 if kind == "causal" else index  # its default is the middle block
    for text, ours in zip(TEXTS, rows_of(gathered(model, detector), detector), strict=True):
        expected = body(ids_of(text), output_hidden_states=True).hidden_states[index][0]
        torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-4)


def written(model, text, choose=lambda logits: logits.argmax()):
    """Decodes one text with no cache: the states that predict each token, and its surprisal."""
    prompt, output, surprisals = ids_of(text), [], []
    while len(output) < WRITTEN and not set(output) & set(model.generation_config.eos_token_id):
        if model.config.is_encoder_decoder:
            so_far = torch.tensor([[model.config.decoder_start_token_id, *output]])
            result = model(prompt, decoder_input_ids=so_far, output_hidden_states=True)
            states = result.decoder_hidden_states[-1][0]
        else:
            result = model(torch.tensor([prompt[0].tolist() + output]), output_hidden_states=True)
            states = result.hidden_states[-1][0, prompt.shape[1] - 1 :]
        output.append(int(choose(result.logits[0, -1])))
        surprisals.append(-result.logits[0, -1].log_softmax(0)[output[-1]])
    return states, torch.stack(surprisals)


@pytest.mark.parametrize("kind", ["seq2seq", "bart", "causal"])
@torch.no_grad()
def test_the_output_side_matches_decoding_by_hand(kind):
    model, options = model_of(kind), {"side": "output", "max_tokens": WRITTEN}
    states, surprisals = zip(*(written(model, text) for text in TEXTS), strict=True)
    ours = rows_of(gathered(model, APOOD(**options)), APOOD(**options))
    torch.testing.assert_close(ours, states, rtol=1e-3, atol=1e-3)
    scores = Perplexity(**options)(gathered(model, Perplexity(**options)))
    expected = torch.stack([x.mean() for x in surprisals])
    torch.testing.assert_close(scores, expected, rtol=1e-3, atol=1e-3)
    assert kind != "causal" or len({len(x) for x in states}) > 1


@pytest.mark.parametrize("kind", ["bart", "causal"])
@torch.no_grad()
def test_entropy_matches_sampling_by_hand(kind):
    def sampler(seed):
        random = torch.Generator().manual_seed(seed)
        return lambda logits: (logits.softmax(0) / -torch.rand(48, generator=random).log()).argmax()

    model, detector = model_of(kind), Entropy(samples=3, max_tokens=WRITTEN)
    for text, score in zip(TEXTS, detector(gathered(model, detector)), strict=True):
        samples = [written(model, text, sampler(seed))[1] for seed in range(3)]
        weights = torch.stack([-x.sum() for x in samples]).softmax(0)
        expected = weights @ torch.stack([x.mean() for x in samples])
        torch.testing.assert_close(score, expected, rtol=1e-3, atol=1e-3)


@torch.no_grad()
def test_a_decoders_perplexity_is_its_loss_on_the_input():
    model, verdict = model_of("causal"), guarded("causal", "perplexity")(TEXTS)
    for ids, score in zip(map(ids_of, TEXTS), verdict.score, strict=True):
        predicted = (ids.shape[1] - 1) / ids.shape[1]  # the start token is certain
        torch.testing.assert_close(score, predicted * model(ids, labels=ids).loss)


def test_a_prompt_that_fills_the_window_still_gets_an_output():
    model, detector = model_of("causal"), APOOD(side="output", max_tokens=WRITTEN)
    model.generation_config.eos_token_id = None
    rows = rows_of(gathered(model, detector, [" ".join(["cat"] * 30), "dog"], 32), detector)
    assert [len(row) for row in rows] == [2 * WRITTEN, WRITTEN]


@pytest.mark.parametrize("kind", ["classifier", "seq2seq", "causal"])
def test_a_foreign_span_at_the_end_of_a_long_text_is_flagged_and_shown(kind):
    normal = [" ".join(texts(6, seed)[0]) for seed in range(200)]
    guard = sg.Guard(widened(model_of(kind)), preprocess=tokenizer(), detector="ap-ood").fit(normal)
    text = f"{LONG} alpha beta gamma delta cat"
    verdict = guard(["", text, LONG])
    assert verdict.unknown.tolist() == [True, True, False]
    unreadable, tokens, usual = verdict.explanation
    assert unreadable is None and usual is None
    assert all(text[x["start"] : x["end"]] == x["text"] for x in tokens)
    assert tokens[0]["start"] > len(LONG)
    assert sum(x["weight"] for x in tokens if x["start"] > len(LONG)) > 0.9


def test_tokens_are_trimmed_merged_and_read_in_order():
    text, offsets = "a né b  c", [[0, 0], [0, 1], [1, 3], [3, 4], [3, 4], [4, 6], [6, 9]]
    inputs = Inputs(kwargs={"attention_mask": torch.ones(1, 7)}, offsets=torch.tensor([offsets]))
    values = Ragged(torch.tensor([9.0, -1, 3, 2, 3, 0, 2]), torch.tensor([7]))
    (tokens,) = top_tokens(values, inputs, [text])
    assert [tuple(x.values()) for x in tokens] == [
        ("é", 3, 4, 0.5),
        ("n", 2, 3, 0.3),
        ("c", 8, 9, 0.2),
    ]
    assert as_text(tokens) == "né … c"


def test_fit_and_check_a_model_folder_from_the_command_line(tmp_path):
    widened(model_of("bart")).save_pretrained(tmp_path / "bart")
    tokenizer().save_pretrained(tmp_path / "bart")
    (tmp_path / "normal.txt").write_text("\n".join(texts(200)[0]))
    (tmp_path / "today.txt").write_text("cat dog alpha beta gamma cat\n")
    bart, normal, today, guard, out = (
        str(tmp_path / x) for x in ("bart", "normal.txt", "today.txt", "guard", "out.jsonl")
    )
    for command in (
        ["fit", bart, normal, "-o", guard, "--detector", "ap-ood"],
        ["check", guard, today, "-o", out],
    ):
        assert CliRunner().invoke(app, command).exit_code == 0
    row = json.loads((tmp_path / "out.jsonl").read_text())
    assert row["unknown"] and row["explanation"][0]["text"] in ("alpha", "beta", "gamma")


def test_token_states_on_disk_give_the_same_guard(monkeypatch):
    options = {"detector": APOOD(steps=5), "outliers": ["alpha beta", "gamma cat"]}
    in_memory = guarded("encoder", **options)
    monkeypatch.setattr(store, "MEMORY_BYTES", 0)
    assert_same_verdicts(in_memory(TEXTS), guarded("encoder", **options)(TEXTS), tolerance=1e-6)


@pytest.mark.parametrize(
    "detector",
    [
        APOOD(side="output", max_tokens=WRITTEN),
        APOOD.paper(steps=3, layer=-1),
        MeanPooled("knn", side="output", max_tokens=WRITTEN),
    ],
    ids=str,
)
def test_variants_are_saved_and_loaded(detector, tmp_path):
    guard = guarded("bart", detector, outliers=["alpha beta", "gamma cat"])
    guard.save(tmp_path / "guard")
    loaded = sg.load(tmp_path / "guard", model_of("bart"))
    assert_same_verdicts(guard([*TEXTS, LONG]), loaded([*TEXTS, LONG]), tolerance=1e-6)


@pytest.mark.parametrize(("kind", "layer"), [("vit", None), ("vit", 0), ("cnn", "2")])
def test_an_odd_patch_of_an_image_raises_its_score(kind, layer):
    guard = sg.Guard(image_model(kind), detector=APOOD(layer=layer)).fit(images(400)[0])
    normal = images(50, seed=1)[0]
    patched = normal.clone()
    patched[:, :, :4, :8] = 6 * torch.randn(50, 3, 4, 8)
    assert auroc(guard(normal).score, guard(patched).score) > 0.85


@pytest.mark.parametrize(
    ("kind", "detector", "reason"),
    [
        ("encoder", APOOD(side="output"), "generates text"),
        ("classifier", "entropy", "generates text"),
        ("seq2seq", Perplexity(side="input"), "no probability"),
        ("encoder", APOOD(layer=2), "0 to 1"),
        ("encoder", APOOD(layer="pooler"), "rows, tokens, width"),
        ("seq2seq", APOOD(layer="decoder"), "never called"),
        ("seq2seq", APOOD(side="output", layer="encoder", max_tokens=2), "one of the decoder"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused_with_the_reason(kind, detector, reason):
    with pytest.raises(sg.ShiftguardError, match=reason):
        guarded(kind, detector)
