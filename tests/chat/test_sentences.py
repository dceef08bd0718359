import pytest
import torch
from chat_models import ODD, chats, model, sentences, texts, tokenizer
from torch.testing import assert_close

import shiftguard as sg
from shiftguard.models import load_model
from shiftguard.models.by_sentence import SENTENCE_FACTS, SENTENCES, Sentences

OFF_TOPIC = sentences(40, seed=5, words=ODD)


def fitted(normal, kind="encoder", **options):
    return sg.Guard(model(kind, labels=3), preprocess=tokenizer(), **options).fit(normal)


@pytest.fixture(scope="module")
def guard():
    return fitted(sentences(500))


@pytest.mark.parametrize("window", [96, 16])
@pytest.mark.parametrize("padding", ["right", "left"])
def test_each_sentence_has_the_features_that_it_has_alone(window, padding):
    parts = [
        "card dr. bank 3.5 fee?!",
        "loan rate pay.",
        "cash bill card bank loan rate fee.",
        "fish river moon",
    ]
    tapped = load_model(model(), preprocess=tokenizer(window=window), prefix="pay ")
    tapped.modality.padding = padding
    tapped.module.embeddings.position_embeddings.weight.data.zero_()  # so either side will do
    rows = [" ".join([*parts[:2], "fee.", *parts[2:]]), "card", parts[1]]
    with torch.no_grad():
        signals = tapped(tapped.modality.prepare(rows)[0], [Sentences()])
        alone = tapped(tapped.modality.prepare([*parts, *rows[1:]])[0]).features
    assert signals.ragged(SENTENCES).lengths.tolist() == [4, 1, 1]
    assert_close(signals.ragged(SENTENCES).values, alone)
    marks = signals.ragged(SENTENCE_FACTS).values[:4].tolist()
    assert [rows[0][start:end] for start, end, *_ in marks] == parts


def test_the_second_pass_reads_each_token_once_and_short_texts_not_at_all(monkeypatch):
    tapped, sizes = load_model(model(), preprocess=tokenizer()), []
    tapped.trace(tapped.modality.prepare(sentences(2))[0])
    run = type(tapped).run

    def counted(self, inputs, *more):
        sizes.append(int((inputs.main > 3).sum()))
        return run(self, inputs, *more)

    monkeypatch.setattr(type(tapped), "run", counted)
    for rows, passes in ((sentences(9), 1), (texts(2, 200), 2), (["card " * 1000], 2)):
        sizes.clear()
        with torch.no_grad():
            tapped(tapped.modality.prepare(rows)[0], [Sentences()])
        assert sum(sizes) == passes * sum(len(tokenizer().tokenize(x)) for x in rows)


def test_an_off_topic_sentence_is_found_and_named(guard):
    rows = [
        f"{x} {odd} {y}"
        for x, odd, y in zip(texts(40, 15, 1), OFF_TOPIC, texts(40, 2, 2), strict=True)
    ]
    verdict = guard(rows)
    assert verdict.unknown.all()
    for row, odd, (named,) in zip(rows, OFF_TOPIC, verdict.explanation, strict=True):
        assert named["text"] == odd == row[named["start"] : named["end"]]


def test_sentences_without_their_marks_are_judged_in_parts(guard):
    normal = [x.replace(".", "") for x in texts(40, 6, 1)]
    assert guard(normal).unknown.float().mean() <= 0.1
    verdict = guard([f"{x}\n{odd}" for x, odd in zip(normal, OFF_TOPIC, strict=True)])
    assert verdict.unknown.all()
    assert all(x["end"] > len(row) for row, (x,) in zip(normal, verdict.explanation, strict=True))


def test_marks_that_the_normal_texts_lack_raise_no_alarms():
    guard = fitted([x.rstrip(".") for x in sentences(300)])
    assert guard(texts(100, 3, 1)).unknown.float().mean() <= 0.07


@pytest.mark.parametrize("counts", [(1,), (6,), (1, 2, 4, 8)])
def test_the_promise_holds_at_every_length(counts):
    guard = fitted([x for count in counts for x in texts(500 // len(counts), count, seed=count)])
    for count in (1, 2, 6, 25):
        assert guard(texts(200, count, seed=20 + count)).unknown.float().mean() <= 0.07


def test_parts_of_a_run_on_sentence_get_an_allowance(guard):
    tapped, judge = guard.model, guard.detector.sentences
    with torch.no_grad():
        inputs = tapped.modality.prepare([f"{'card fee ' * 10}. {sentences(1)[0]}"])[0]
        signals = tapped(inputs, guard.fitted.needs(tapped))
    partial, allowed = signals.ragged(SENTENCE_FACTS).values[:, 5], judge.each(signals).values
    assert partial.tolist() == [1, 1, 1, 0]
    partial.zero_()
    assert (judge.each(signals).values > allowed).tolist() == [True, True, True, False]


def test_lengths_that_the_threshold_has_not_seen_are_not_calibrated(tmp_path):
    fitted(texts(120, 4)).save(tmp_path)
    guard = sg.load(tmp_path, model(), preprocess=tokenizer())
    rows = [texts(1, count, seed=9)[0] for count in (1, 4, 20)]
    assert guard(rows).calibrated.tolist() == [False, True, False]
    assert guard(texts(100, 4, seed=1)).calibrated.all()
    guard.calibrate(texts(60, 20, seed=2))
    assert guard(rows).calibrated.tolist() == [False, False, True]


def test_a_sentence_encoder_finds_a_turn_and_keeps_the_promise():
    class UnitLength(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.words = torch.nn.Embedding.from_pretrained(model().get_input_embeddings().weight)

        def forward(self, input_ids, attention_mask, token_type_ids=None):
            total = (self.words(input_ids) * attention_mask[..., None]).sum(1)
            return torch.nn.functional.normalize(total)

    guard = sg.Guard(UnitLength(), preprocess=tokenizer(), task="embedding").fit(chats(300, 0, 4))
    assert guard.detector.sentences.distance.shrinkage
    for turns in (1, 4, 12):
        assert guard(chats(100, 1, turns)).unknown.float().mean() <= 0.07
    odd = ({"role": "user", "content": x} for x in OFF_TOPIC)
    assert guard([[*x, y] for x, y in zip(chats(40, 2, 4), odd, strict=True)]).unknown.all()


def test_short_texts_keep_their_scores_and_a_classifier_its_logits():
    guard, rows = fitted(sentences(200), "classifier"), [*sentences(5, 1), *texts(5, 3, 2)]
    verdict = guard(rows)
    with torch.no_grad():
        inputs = tokenizer()(rows, padding=True, return_tensors="pt")
        assert_close(verdict.logits, model("classifier", labels=3)(**inputs).logits)
    assert_close(torch.cat([guard([x]).score for x in rows]), verdict.score, atol=1e-3, rtol=1e-3)
    guard.detector.sentences = None
    assert torch.equal(guard(rows).score[:5], verdict.score[:5])


def test_a_score_does_not_depend_on_the_batch():
    guard = fitted([x for count in (1, 2, 3) for x in texts(80, count, seed=count)])
    rows = ["card", "card fee.", "fee. bank. card.", *sentences(1, 7), *texts(1, 3, 8)]
    assert_close(torch.cat([guard([x]).score for x in rows]), guard(rows).score, atol=1e-3, rtol=0)


def test_the_turn_is_named_behind_a_long_system_prompt():
    system = {"role": "system", "content": " ".join(sentences(6, seed=9))}
    guard = fitted([[system, *row] for row in chats(200, turns=4)])
    rows = [[system, *row] for row in chats(40, seed=1, turns=4)]
    assert guard(rows).unknown.float().mean() <= 0.1
    for row, odd in zip(rows, OFF_TOPIC, strict=True):
        row[3]["content"] = odd.rstrip(".")
    found = [(x["turn"], x["role"], x["text"]) for (x,) in guard(rows).explanation]
    assert found == [(3, "user", row[3]["content"]) for row in rows]


def test_a_second_encoder_reads_the_sentences():
    guard = fitted(sentences(200), "classifier", encoder=(model(), tokenizer(window=20)))
    verdict = guard([f"{texts(1, 6, 1)[0]} {OFF_TOPIC[0]}"])
    assert verdict.explanation[0][0]["text"] == OFF_TOPIC[0]
