import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import tokenizers
import torch
import transformers as hf
from chat_models import ODD, chats, model, pairs, sentences, texts, tokenizer
from fastapi.testclient import TestClient
from typer.testing import CliRunner

import shiftguard as sg
from shiftguard.cli import app
from shiftguard.serving import FlaggedFolder, create_app

FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


def off_topic(rows):
    odd = sentences(rows, words=ODD)
    return [[*x, {"role": "user", "content": y}] for x, y in zip(chats(rows, 3), odd, strict=True)]


def exported(guard, path):
    guard.export(path)
    session = onnxruntime.InferenceSession(path)
    meta = {k: json.loads(x) for k, x in session.get_modelmeta().custom_metadata_map.items()}
    words = tokenizers.Tokenizer.from_str(json.dumps(meta["tokenizer"]))
    words.encode_special_tokens = meta["encode_special_tokens"]

    def scores(rows, **options):
        encoded = words.encode_batch(rows, **options)
        names = [x.name for x in session.get_inputs()]
        feed = {x: np.int64([getattr(row, FIELDS[x]) for row in encoded]) for x in names}
        return session.run(["score"], feed)[0]

    return meta, scores


def test_a_graph_judges_conversations_and_their_sentences(tmp_path):
    guard = sg.Guard(model("chat"), preprocess=tokenizer("chat", 32)).fit(chats(120))
    meta, scores = exported(guard, tmp_path / "guard.onnx")
    words = hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE())
    )
    for rows in (
        off_topic(2) + chats(2, 4, turns=9),
        chats(1, 5),
        [[{"role": "user", "content": "fee"}]],
    ):
        rendered = words.apply_chat_template(
            rows, chat_template=meta["chat_template"], tokenize=False, **meta["named_tokens"]
        )
        found = scores(rendered, add_special_tokens=False)
        np.testing.assert_allclose(found, guard(rows).score, rtol=2e-3, atol=2e-3)
    beside_empty = scores(["", *rendered], add_special_tokens=False)
    np.testing.assert_allclose(beside_empty, [np.inf, *found], rtol=2e-3, atol=2e-3)


def test_a_graph_judges_long_pairs(tmp_path):
    guard = sg.Guard(model("classifier"), preprocess=tokenizer(window=24)).fit(pairs(100))
    long = texts(2, 8)
    rows = [*pairs(2, 1), ("card [SEP]", long[0]), (long[1], "fee"), tuple(long)]
    found = exported(guard, tmp_path / "guard.onnx")[1](rows)
    np.testing.assert_allclose(found, guard(rows).score, rtol=2e-3, atol=2e-3)


def test_the_server_takes_conversations_and_keeps_them_whole(tmp_path):
    guard, rows = sg.Guard(model(), preprocess=tokenizer()).fit(chats(120)), off_topic(3)
    expected = guard(rows)
    with TestClient(create_app(guard, keep=FlaggedFolder(tmp_path)), "http://localhost") as client:
        answers = client.post("/check", json={"messages": [*rows, [{"role": "user"}]]}).json()
        one = client.post("/check", json={"messages": rows[0]}).json()
        assert client.post("/check", json={"messages": rows, "texts": []}).status_code == 422
    assert [x["explanation"] for x in answers["verdicts"][:3]] == expected.explanation
    assert "no content" in answers["verdicts"][3]["error"]
    assert len(one["verdicts"]) == 1
    assert guard(tmp_path / "flagged.jsonl").text == expected.text


def test_the_server_takes_pairs():
    guard = sg.Guard(model("classifier"), preprocess=tokenizer()).fit(pairs(100))
    with TestClient(create_app(guard), "http://localhost") as client:
        answers = client.post("/check", json={"pairs": pairs(3, 1)}).json()["verdicts"]
    assert [x["score"] for x in answers] == pytest.approx(guard(pairs(3, 1)).score.tolist())


def test_from_the_command_line_to_a_report_and_an_update(tmp_path, monkeypatch):
    def run(line):
        result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
        assert result.exit_code == 0, result.output

    monkeypatch.chdir(tmp_path)
    model("chat").save_pretrained("model")
    tokenizer("chat").save_pretrained("model")
    for name, rows in (("normal", chats(120)), ("today", off_topic(6))):
        pd.DataFrame({"messages": rows}).to_json(f"{name}.jsonl", orient="records", lines=True)
    run("fit model normal.jsonl -o guard")
    run("check guard today.jsonl -o verdicts.csv --report page.html")
    verdicts = pd.read_csv("verdicts.csv")
    (named,) = json.loads(verdicts["explanation"][0])
    assert named["turn"] == 2
    assert named["text"] in (tmp_path / "page.html").read_text()

    verdicts.assign(review="ok").to_csv("reviewed.csv", index=False)
    updated, expected = (
        sg.load("guard").update("reviewed.csv"),
        sg.load("guard").update(off_topic(6)),
    )
    torch.testing.assert_close(updated(off_topic(9)).score, expected(off_topic(9)).score)

    run("fit model normal.jsonl -o output --detector perplexity(side=output)")
    assert "does not end with one" in sg.load("output")(off_topic(1)).error[0]


def test_the_commands_take_pairs_under_other_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model("classifier").save_pretrained("model")
    tokenizer().save_pretrained("model")
    pd.DataFrame(pairs(100), columns=["query", "passage"]).to_csv("pairs.csv", index=False)
    named = "pairs.csv --input-column query --pair-column passage -o"
    for line in (f"fit model {named} guard", f"check guard {named} verdicts.csv"):
        assert CliRunner().invoke(app, line.split()).exit_code == 0
    expected = sg.load("guard")(pairs(100)).score.numpy()
    np.testing.assert_allclose(pd.read_csv("verdicts.csv")["score"], expected, atol=1e-4)
