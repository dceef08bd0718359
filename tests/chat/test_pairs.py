import pandas as pd
import pytest
import torch
from chat_models import chats, model, pairs, sentences, tokenizer
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.data import DataLoader

import shiftguard as sg
from shiftguard.data import open_data
from shiftguard.detectors import APOOD, MeanPooled, Perplexity
from shiftguard.models import load_model
from shiftguard.models.generation import OutputTokens

from helpers import text_model
from helpers import texts as topics
from helpers import tokenizer as topic_tokenizer


def columns(rows):
    return {"text": [x for x, _ in rows], "text_pair": [x for _, x in rows]}


def reranker(window=96, **options):
    return sg.Guard(model("classifier"), preprocess=tokenizer(window=window), **options)


def own_scores(first, second):
    with torch.no_grad():
        inputs = tokenizer()(first, second, padding=True, return_tensors="pt")
        return model("classifier")(**inputs).logits[:, 0]


def test_a_cross_encoder_gives_its_own_scores(tmp_path):
    rows = pairs(5)
    table = columns(rows)
    pd.DataFrame(table).to_csv(tmp_path / "a.csv", index=False)
    pd.DataFrame(table).to_parquet(tmp_path / "a.parquet")
    guard, expected = reranker(detector=None), own_scores(*table.values())
    for data in (
        rows,
        iter(rows),
        table,
        tuple(table.values()),
        list(map(list, rows)),
        [(row, 1) for row in rows],
        [(*row, 1) for row in rows],
        (rows, [0, 1, 0, 1, 0]),
        [sg.Pair(*row) for row in rows],
        DataLoader(rows, batch_size=2),
        tmp_path / "a.csv",
        tmp_path / "a.parquet",
        sg.Data({"q": table["text"], "p": table["text_pair"]}, input_column="q", pair_column="p"),
    ):
        assert_close(guard(data).logits[:, -1], expected)
    assert_close(guard(rows[0]).logits[:, -1], expected[:1])


def test_a_marker_in_a_pair_stays_text():
    found = reranker(detector=None)([("card [SEP] fee", "bank")]).logits[:, -1]
    assert_close(found, own_scores(["card [ SEP ] fee"], ["bank"]))


def test_each_window_of_a_long_pair_has_the_first_text():
    query, words = "card fee", ("bank loan rate pay cash " * 5).split()
    parts = [" ".join(words[at : at + 11]) for at in (0, 11, 22)]
    sizes = torch.tensor([16.0, 16, 8])
    found = reranker(16, detector=None)([(query, " ".join(words))]).logits[0, -1]
    assert_close(found, own_scores([query] * 3, parts) @ sizes / sizes.sum())


def test_a_long_first_text_loses_no_token():
    modality = reranker(16, detector=None).model.modality
    pair = sg.Pair("card " * 40, "bank " * 30)
    inputs = modality.prepare([pair])[0]
    assert inputs.main.shape[1] == 16
    assert len(inputs.offsets[inputs.mask.bool()].unique(dim=0)) == 70 + 1


def read(rows, classes=None):
    modality = load_model(model(), preprocess=tokenizer()).modality
    return next(open_data(rows, modality, classes).batches(1000))


def test_texts_with_labels_are_still_read_so():
    texts = sentences(20)
    for labels in (["a", "b"] * 10, ["a long name for a class"] * 20, list(range(20))):
        for batch in (read(list(zip(texts, labels, strict=True))), read((texts, labels))):
            assert (list(batch.items), list(batch.labels)) == (texts, labels)
    assert read([("card", "one with a long name")], ["one with a long name"]).items == ("card",)
    assert all(isinstance(x, sg.Pair) for x in read(pairs(20)).items)
    assert all(isinstance(x, sg.Pair) for x in read(pairs(2) * 10).items)


def test_class_names_that_are_sentences_are_labels_wherever_the_classes_are_known():
    names = ["Where is my card?", "Why was I charged?", "How do I pay?", "Who are you then?"]
    normal, new = ([(x, names[y]) for x, y in zip(*topics(200, k), strict=True)] for k in (0, 1))
    options = {"preprocess": topic_tokenizer(), "classes": names, "head": "probe"}
    network = text_model("encoder")
    guard = sg.Guard(network, detector="knn", **options).fit(normal)
    review = guard.review(new)
    assert review.accuracy > 0.5 and not review.estimated
    assert guard.calibrate(new).last_move.accuracy > 0.5
    assert sg.compare(network, normal, ["cat car"], detectors="msp", **options).standings
    assert sg.stress(network, normal, adapters=(), shifts=(), **options).outcomes[0].accuracy > 0.5


def test_tuples_that_may_be_either_are_refused():
    with pytest.raises(sg.ShiftguardError, match="may be a label or the second text"):
        read([("card", "bank loan"), ("fee", "cash bill")])
    with pytest.raises(sg.ShiftguardError, match="may be a label or the second text"):
        read([(x, "this is about loans") for x in sentences(9)], ["entailment", "neutral"])
    guard = sg.Guard(model(), preprocess=tokenizer(), detector="knn").fit(sentences(100))
    with pytest.raises(sg.ShiftguardError, match="the guard takes single texts"):
        guard(pairs(2))
    assert "fitted on single texts" in guard(columns(pairs(1))).error[0]
    assert guard(sg.Data(columns(pairs(1)), input_column="text")).error == [None]


def test_two_tuples_of_two_texts_are_not_taken_for_columns():
    with pytest.raises(sg.ShiftguardError, match="two pairs or two columns"):
        read(tuple(pairs(2)))
    for rows in (tuple(pairs(3)), tuple(zip(*pairs(3), strict=True))):
        assert [(x.first, x.second) for x in read(rows).items] == pairs(3)


def test_a_guard_of_pairs_takes_pairs_alone(tmp_path):
    reranker().fit(pairs(100)).save(tmp_path)
    guard = sg.load(tmp_path, model("classifier"), preprocess=tokenizer())
    errors = guard([("card", "fee"), "card", ("card", None), ("card", " "), ["a", "b", "c"]]).error
    assert errors[0] is None
    causes = ("fitted on pairs", "no second text", "is empty", "must be a pair")
    assert all(cause in error for cause, error in zip(causes, errors[1:], strict=True))
    assert "no second text" in guard([("card", None), ("card", "fee")]).error[0]


def token_by_token(module, prompt, response, window=96):
    """The mean surprisal, and the last layer's states, with one call for each token."""
    surprisals, states = [], []
    for at, token in enumerate(response):
        if module.config.is_encoder_decoder:
            fed = {"input_ids": [prompt], "decoder_input_ids": [[0, *response[:at]]]}
        else:
            fed = {"input_ids": [(prompt + response[:at])[-window:]]}
        with torch.no_grad():
            output = module(
                **{k: torch.tensor(x) for k, x in fed.items()}, output_hidden_states=True
            )
        surprisals.append(F.cross_entropy(output.logits[0, -1], torch.tensor(token)))
        states.append(output.get("hidden_states", output.get("decoder_hidden_states"))[-1][0, -1])
    return torch.stack(surprisals).mean(), torch.stack(states)


def without_generation(kind, monkeypatch):
    module = model(kind)
    monkeypatch.setattr(type(module), "generate", lambda *_, **__: pytest.fail("It generates."))
    return module


@pytest.mark.parametrize("kind", ["chat", "t5"])
@pytest.mark.parametrize("side", [None, "output"])
def test_a_response_is_scored_by_teacher_forcing(kind, side, monkeypatch):
    module, words, rows = without_generation(kind, monkeypatch), tokenizer(kind), pairs(4, seed=1)
    guard = sg.Guard(module, preprocess=words, detector=Perplexity(side=side)).fit(pairs(100))
    given = [
        (words(x).input_ids, words(y, add_special_tokens=kind == "t5").input_ids) for x, y in rows
    ]
    expected = [token_by_token(module, *x) for x in given]
    table = {"prompt": [x for x, _ in rows], "response": [x for _, x in rows]}
    assert_close(guard(table).score, torch.stack([x for x, _ in expected]))
    need = OutputTokens("states", APOOD(side="output").needs(guard.model)[0].path, 1)
    with torch.no_grad():
        inputs = guard.model.modality.prepare([sg.Pair(*x) for x in rows])[0]
        states = guard.model(inputs, [need]).ragged("states")
    assert_close(states.values, torch.cat([x for _, x in expected]), atol=1e-4, rtol=1e-4)


def test_the_last_turn_is_scored_after_the_generation_prompt(monkeypatch):
    module, words = without_generation("chat", monkeypatch), tokenizer("chat")
    guard = sg.Guard(module, preprocess=words, detector=Perplexity(side="output")).fit(chats(100))
    (row,) = chats(1, seed=1, turns=4)
    prompt = words.apply_chat_template(row[:-1], add_generation_prompt=True)["input_ids"]
    response = words.apply_chat_template(row)["input_ids"][len(prompt) :]
    verdict = guard([row, row[:-1]])
    assert_close(verdict.score[0], token_by_token(module, prompt, response)[0])
    assert "does not end with one" in verdict.error[1]


def test_a_response_past_the_window_is_scored_whole(monkeypatch):
    module, words = without_generation("chat", monkeypatch), tokenizer("chat", 16)
    guard = sg.Guard(module, preprocess=words, detector=MeanPooled(side="output")).fit(pairs(100))
    rows = [sg.Pair("card " * 40, "bank fee " * 15), sg.Pair("card", "fee")]
    with torch.no_grad():
        signals = guard.model(
            guard.model.modality.prepare(rows)[0], guard.fitted.needs(guard.model)
        )
    assert signals.ragged(guard.detector.source.key).lengths.tolist() == [30, 1]
    assert_close(guard(rows).score[:1], guard(rows[:1]).score)


def test_entropy_refuses_a_response():
    guard = sg.Guard(model("t5"), preprocess=tokenizer("t5"), detector="entropy")
    with pytest.raises(sg.UnsoundError, match="these rows bring a response"):
        guard.fit(pairs(100))
