"""The texts of the text benchmark. Rows for fitting, tuning and reporting never overlap."""

import random
from dataclasses import dataclass
from functools import cache
from itertools import cycle, groupby

from transformers import AutoTokenizer

from common import table

T5 = "google-t5/t5-small"
FITTING, OUTLIERS = 1000, 512  # `fit` keeps half of a user's 2,000 texts for the threshold
SPLITS = {"tuning": slice(0, 150), "report": slice(150, 450)}  # of each unknown set
DOMAINS = {"Medical": "medical", "Law": "law", "Koran": "koran", "IT": "it"}


@dataclass(frozen=True)
class Texts:
    prompt: str  # what T5 is told to do
    fitting: list
    normal: list
    unknown: dict
    outliers: list  # other rows of the unknown sets, in turn


@cache
def _tokenizer():
    return AutoTokenizer.from_pretrained(T5).backend_tokenizer


@cache
def length(text):
    return len(_tokenizer().encode(text, add_special_tokens=False))


def cut(texts, tokens):
    """The first `tokens` tokens of the distinct texts that have as many."""
    encodings = _tokenizer().encode_batch([x[:2000] for x in texts], add_special_tokens=False)
    pairs = zip(texts, encodings, strict=True)
    return list(dict.fromkeys(x[: e.offsets[tokens - 1][1]] for x, e in pairs if len(e) >= tokens))


def _texts(data, name, column="text"):
    return list(dict.fromkeys(table(data, f"text/{name}")[column]))


def _matched(pool, like):
    """For each text of `like`, the unused one of `pool` that is closest in length."""
    left, chosen = {text: length(text) for text in pool}, []
    for wanted in map(length, like):
        chosen.append(min(left, key=lambda text: abs(left[text] - wanted)))
        del left[chosen[-1]]
    return chosen


def like_in_length(normal, unknown):
    """Rows of `normal`, drawn so that their lengths are distributed as those of `unknown`.

    Picking the unknown texts is not enough, since the IT domain runs out of long sentences.
    """
    ordered = sorted(range(len(normal)), key=lambda row: length(normal[row]))
    turns = {n: cycle([*rows]) for n, rows in groupby(ordered, lambda row: length(normal[row]))}
    wanted = [min(turns, key=lambda n: abs(n - length(text))) for text in unknown]
    return [next(turns[n]) for n in 10 * wanted]


def _setting(prompt, normal, unknown, split):
    tests = {"tuning": normal[FITTING:][:300], "report": normal[FITTING:][300:800]}
    spare = zip(*(texts[SPLITS["report"].stop :] for texts in unknown.values()), strict=False)
    outliers = [text for turn in spare for text in turn][:OUTLIERS]
    chosen = {name: texts[SPLITS[split]] for name, texts in unknown.items()}
    return Texts(prompt, normal[:FITTING], tests[split], chosen, outliers)


def summarisation(data, split):
    """Every text has 64 tokens."""
    names = {"CNN/DailyMail": "cnn_dailymail", "SAMSum": "samsum", "Reddit": "reddit_dreaddit"}
    unknown = {title: cut(_texts(data, name), 64) for title, name in names.items()}
    return _setting("summarize: ", cut(_texts(data, "xsum"), 64), unknown, split)


def translation(data, split):
    """Whole sentences. Each unknown one is picked to match a normal one's length."""
    normal = [text for text in _texts(data, "wmt14_en_fr") if 8 <= length(text) <= 40]
    unknown = {
        title: _matched(_texts(data, f"opus_{name}_en_de"), normal[:578])
        for title, name in DOMAINS.items()
    }
    return _setting("translate English to French: ", normal, unknown, split)


def foreign_span(data, split):
    """XSum texts in which 6 of the 64 tokens, from a random word on, come from elsewhere."""
    texts, chance = summarisation(data, split), random.Random(0)
    sources = {
        "German": _texts(data, "wmt14_en_de", "target"),
        "Medical": _texts(data, "opus_medical_en_de"),
        "Chat": _texts(data, "samsum"),
    }

    def planted(host, span):
        starts = [a for a, _ in _tokenizer().encode(host, add_special_tokens=False).offsets]
        at = chance.choice([at for at in starts[:50] if host[max(0, at - 1)] == " " or not at])
        return cut([f"{host[:at]}{span} {host[at:]}"], 64)[0]

    def plant_all(spans, hosts):
        return list(map(planted, hosts, spans))

    spans = {name: cut(source, 6) for name, source in sources.items()}
    unknown = {name: plant_all(x[SPLITS[split]], texts.normal) for name, x in spans.items()}
    spare = zip(*(x[SPLITS["report"].stop :] for x in spans.values()), strict=False)
    outliers = plant_all([span for turn in spare for span in turn][:OUTLIERS], texts.fitting)
    return Texts(texts.prompt, texts.fitting, texts.normal, unknown, outliers)


SETTINGS = {"Summarisation": summarisation, "Translation": translation, "Span": foreign_span}
