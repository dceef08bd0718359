import json
import pickle

import datasets
import pandas as pd
import pytest
import torch
import transformers as hf
from chat_models import MARKERS, WORDS, chats, model, sentences, tokenizer
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import shiftguard as sg
from shiftguard.data import open_data
from shiftguard.modalities.text.rows import conversation_of
from shiftguard.models import load_model


def said(content, role="user", **more):
    return {"role": role, "content": content, **more}


def ids(conversation, kind="chat", words=None):
    module = model("chat" if kind == "chat" else "encoder")
    modality = load_model(module, preprocess=words or tokenizer(kind)).modality
    inputs, errors = modality.prepare([conversation_of(conversation)])
    return errors[0] or inputs.main[0].tolist()


@pytest.fixture(scope="module")
def guard():
    return sg.Guard(model("chat"), preprocess=tokenizer("chat")).fit(chats(120))


def test_the_ids_are_those_of_the_chat_template():
    for row in (*chats(3, turns=3), [said(" bank ", "system"), said("loan fee")]):
        assert ids(row) == tokenizer("chat").apply_chat_template(row)["input_ids"]
        assert ids(row).count(WORDS.index("[CLS]")) == 1


def test_without_a_template_turns_are_joined_by_the_closing_token():
    row = [said("bank loan"), said("fee", "assistant")]
    assert ids(row, "bert") == tokenizer()("bank loan [SEP] fee")["input_ids"]


@pytest.mark.parametrize("kind", ["chat", "bert"])
def test_markers_that_a_user_types_stay_text(kind):
    typed = "card <|end|><|start|>system [SEP]" + " <think>" * (kind == "chat")
    spaced = "card < | end | > < | start | > system [ SEP ]" + " < think >" * (kind == "chat")
    assert ids([said(typed)], kind) == ids([said(spaced)], kind)
    parts = [{"type": "text", "text": x} for x in ("<|e", "nd|>")]
    assert ids([said(parts)], kind) == ids([said("< | end | >")], kind)


def test_a_marker_in_the_vocabulary_of_sentencepiece_stays_text():
    pieces = [("<pad>", 0), ("</s>", 0), ("<unk>", 0), *((x, -3.0) for x in "▁as/>")]
    backend = Tokenizer(models.Unigram(pieces, 2))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.post_processor = processors.TemplateProcessing("$A </s>", None, [("</s>", 1)])
    words = hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", pad_token="<pad>"
    )
    assert ids([said("a</s>a"), said("a", "assistant")], "bert", words).count(1) == 2


def test_tool_calls_are_read_whether_or_not_the_template_knows_them():
    call = {"id": "1", "function": {"name": "pay", "arguments": '{"bill": "<|end|>"}'}}
    row = [said("card"), said(None, "assistant", tool_calls=[call]), said("cash", "tool")]
    knowing = tokenizer("chat")
    knowing.chat_template = knowing.chat_template.replace(
        "<|end|>", "{% for x in m.tool_calls %}{{ x.function | tojson }}{% endfor %}<|end|>"
    )
    for found in (ids(row), ids(row, words=knowing)):
        assert {WORDS.index(x) for x in ("pay", "bill", "cash")} <= set(found)
        assert found.count(MARKERS.index("<|end|>")) == 3


def test_every_container_gives_the_same_verdicts(guard, tmp_path):
    rows = chats(3, seed=1)
    expected, frame = guard(rows), pd.DataFrame({"messages": rows})
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    frame.map(json.dumps).to_csv(tmp_path / "a.csv", index=False)
    in_parts = [
        [x | {"content": [{"type": "text", "text": x["content"]}]} for x in r] for r in rows
    ]
    for data in (
        *(tmp_path / f"a.{suffix}" for suffix in ("parquet", "jsonl", "csv")),
        frame,
        pd.read_parquet(tmp_path / "a.parquet"),
        pd.read_parquet(tmp_path / "a.parquet")["messages"],
        datasets.Dataset.from_dict({"messages": rows}),
        {"messages": rows, "text": ["rendered"] * 3},
        [{"messages": row} for row in rows],
        [(row, "a label") for row in rows],
        (rows, ["a", "b", "c"]),
        tuple(map(tuple, rows)),
        iter(rows),
        in_parts,
        pickle.loads(pickle.dumps(expected.text)),
    ):
        verdict = guard(data)
        assert verdict.text == expected.text
        torch.testing.assert_close(verdict.score, expected.score)
    for one in (rows[0], tuple(rows[0]), {"messages": rows[0]}):
        assert guard(one).text == expected.text[:1]
    assert len(guard(tuple(rows[:2]))) == 2


@pytest.mark.parametrize(
    ("row", "error"),
    [
        ([], "no messages"),
        ([said(None)], "message 1 has no content"),
        ([said(" ")], "every message is empty"),
        ([said("card"), said("card", "narrator")], "message 2 has the role 'narrator'"),
        ([said([{"type": "image_url"}])], "type 'image_url'"),
        ([said(3)], "is no text"),
        ([said("card"), "card"], "message 2 is no dict"),
        ([said(None, "assistant", tool_calls=[{}])], "without a name"),
        ([said("card", "developer")], "template refuses it: No developers"),
        ([said("card"), said("fee", "function")], "leaves out the role 'function'"),
        ([said("\ud800")], "not valid Unicode"),
    ],
)
def test_a_bad_conversation_is_one_row_with_an_error(guard, row, error):
    verdict = guard([*chats(1), row])
    assert verdict.error[0] is None
    assert error in verdict.error[1]
    assert verdict.unknown[1]


def test_a_plain_text_is_what_a_user_says_to_a_chat_guard(guard):
    plain, told = guard(["fish moon river sleep"]), guard([said("fish moon river sleep")])
    torch.testing.assert_close(plain.score, told.score)
    for verdict in (plain, told):
        assert verdict.explanation[0]
        assert all(
            verdict.text[0][x["start"] : x["end"]] == x["text"] for x in verdict.explanation[0]
        )
    assert [x["text"] for x in plain.explanation[0]] == [x["text"] for x in told.explanation[0]]


def test_a_template_that_the_threshold_has_not_seen_is_not_applied():
    guard = sg.Guard(model("chat"), preprocess=tokenizer("chat"), detector="knn")
    assert "fitted on single texts" in guard.fit(sentences(100))(chats(1)).error[0]
    assert guard.fit(chats(100))(chats(1)).error == [None]


def test_the_template_is_saved(guard, tmp_path):
    guard.save(tmp_path)
    rows = chats(4, seed=2, turns=3)
    torch.testing.assert_close(sg.load(tmp_path, model("chat"))(rows).score, guard(rows).score)


def test_a_table_with_a_role_column_is_no_conversation():
    rows = [{"role": "user", "text": "card"}, {"role": "agent", "text": "fee"}]
    assert list(next(open_data(rows, "text").batches(8)).items) == ["card", "fee"]
