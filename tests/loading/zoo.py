"""Small transformers with random weights, and what their own library answers."""

import torch
import transformers as hf

import shiftguard as sg

from helpers import texts

WORDS = " ".join(texts(9)[0]).split()
WINDOW = 16  # of helpers.tokenizer, which adds two special tokens
MIXED = [" ".join(WORDS[count:][:count]) for count in (3, 14, 1, 31, 8, 15, 8, 28)]
_SIZES = {
    "vocab_size": 48,
    "pad_token_id": 0,
    "eos_token_id": 1,
    "bos_token_id": 3,
    "num_labels": 3,
    "initializer_range": 0.3,
}
_LAYERS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_BERT = _LAYERS | {"intermediate_size": 16, "max_position_embeddings": 32}
_LLAMA = _BERT | {"num_key_value_heads": 2, "head_dim": 8}
_T5 = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
_XLM = {"emb_dim": 16, "n_layers": 1, "n_heads": 2, "pad_index": 0, "init_std": 0.3}
_BART = {"d_model": 16, "init_std": 0.3, "max_position_embeddings": 32} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 16))
}
TEXT_MODELS = {
    **dict.fromkeys(("bert", "roberta", "camembert", "xlm-roberta", "mpnet", "ernie"), _BERT),
    **dict.fromkeys(("deberta-v2", "roformer", "data2vec-text", "fnet", "nystromformer"), _BERT),
    **dict.fromkeys(("albert", "electra", "convbert"), _BERT | {"embedding_size": 16}),
    **dict.fromkeys(("llama", "qwen2", "qwen3", "mistral", "gemma"), _LLAMA),
    "modernbert": _BERT | {"num_hidden_layers": 2, "cls_token_id": 3, "sep_token_id": 1},
    "distilbert": {"dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 16},
    "xlnet": {"d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 16},
    "xlm": _XLM,
    "flaubert": _XLM | {"summary_type": "mean"},
    "gpt2": _LAYERS | {"n_positions": 32},
    "gpt_neox": _BERT,
    "opt": _LAYERS | {"ffn_dim": 16, "word_embed_proj_dim": 16, "init_std": 0.3},
    "bloom": {"hidden_size": 16, "n_layer": 1, "n_head": 2},
    "t5": _T5 | {"decoder_start_token_id": 0},
    "bart": _BART,
}


def build(kind, auto=hf.AutoModelForSequenceClassification, **options):
    config = hf.AutoConfig.for_model(kind, **_SIZES | TEXT_MODELS[kind] | options)
    return auto.from_config(config).eval()


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return folder


def over_windows(answer, rows=MIXED, room=WINDOW - 2, repeated=2):
    """Each window is answered alone, without padding, and counts by its tokens."""
    results = []
    for words in map(str.split, rows):
        windows = [words[at : at + room] for at in range(0, len(words), room)]
        sizes = torch.tensor([len(window) + float(repeated) for window in windows])
        with torch.no_grad():
            answers = torch.stack([answer(" ".join(window)) for window in windows])
        results.append(sizes @ answers / sizes.sum())
    return torch.stack(results)


def logits_of(model, tokenizer):
    return lambda text: model(**tokenizer(text, return_tensors="pt")).logits[0]


def signals(model, rows=MIXED, **options):
    guard = model if isinstance(model, sg.Guard) else sg.Guard(model, detector=None, **options)
    inputs, errors = guard.model.modality.prepare(rows)
    assert not any(errors)
    with torch.no_grad():
        return guard.model(inputs)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-4 * float(expected.abs().max()))
