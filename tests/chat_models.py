"""Tiny models whose tokenizers know sentences, pairs and a chat template."""

import random

import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers, processors

USUAL = ["card", "bank", "loan", "rate", "fee", "cash", "bill", "pay"]
ODD = ["fish", "sleep", "river", "moon"]
MARKERS = ["[PAD]", "[SEP]", "[UNK]", "[CLS]", "<|start|>", "<|end|>"]
WORDS = [*MARKERS, *USUAL, *ODD, *".?!<|>[]", "SEP", "start", "end", "think", "dr", "3", "5"]
WORDS += ["system", "user", "assistant", "tool"]
TEMPLATE = (
    "{{ cls_token }}{% for m in messages %}"
    "{% if m.role == 'developer' %}{{ raise_exception('No developers') }}{% endif %}"
    "{% if m.role != 'function' %}<|start|>{{ m.role }} {{ m.content | trim }}<|end|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant {% endif %}"
    "{% if false %}<think>{% endif %}"
)


def tokenizer(kind="bert", window=96):
    backend = Tokenizer(models.WordLevel({w: i for i, w in enumerate(WORDS)}, unk_token="[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    single, pair = {
        "bert": ("[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1"),
        "t5": ("$A [SEP]", "$A [SEP] $B [SEP]"),
        "chat": ("[CLS] $A", "[CLS] $A $B"),
    }[kind]
    backend.post_processor = processors.TemplateProcessing(
        single, pair, [("[CLS]", 3), ("[SEP]", 1)]
    )
    backend.add_special_tokens(MARKERS)
    backend.add_tokens(["<think>"])
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="[PAD]",
        cls_token="[CLS]",
        model_max_length=window,
        model_input_names=["input_ids", "attention_mask", *["token_type_ids"] * (kind == "bert")],
        chat_template=TEMPLATE if kind == "chat" else None,
    )


def model(kind="encoder", labels=1):
    tokens = {"vocab_size": len(WORDS) + 1, "pad_token_id": 0, "eos_token_id": 1}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        if kind == "t5":
            sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
            config = hf.T5Config(**sizes, **tokens, decoder_start_token_id=0)
            return hf.T5ForConditionalGeneration(config).eval()
        if kind == "chat":
            sizes = {"n_embd": 48, "n_layer": 1, "n_head": 2, "n_positions": 96, "bos_token_id": 3}
            writer = hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, **tokens))
            writer.transformer.wte.weight.data *= 10  # so that words outweigh positions
            return writer.eval()
        sizes = {"hidden_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = hf.BertConfig(
            **sizes, **tokens, intermediate_size=32, num_labels=labels, initializer_range=0.1
        )
        return (hf.BertModel if kind == "encoder" else hf.BertForSequenceClassification)(
            config
        ).eval()


def sentences(rows, seed=0, words=USUAL):
    draw = random.Random(seed)
    return [" ".join(draw.choices(words, k=draw.randint(5, 8))) + "." for _ in range(rows)]


def texts(rows, count, seed=0):
    every = sentences(rows * count, seed)
    return [" ".join(every[at::rows]) for at in range(rows)]


def chats(rows, seed=0, turns=2):
    every = iter(sentences(rows * turns, seed))
    roles = [("user", "assistant")[at % 2] for at in range(turns)]
    return [[{"role": role, "content": next(every)} for role in roles] for _ in range(rows)]


def pairs(rows, seed=0):
    return list(zip(sentences(rows, seed), sentences(rows, seed + 100), strict=True))
