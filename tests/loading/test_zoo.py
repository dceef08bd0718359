"""The guard answers as each model's own library does, for short and long texts in one batch."""

import peft
import pytest
import torch
import transformers as hf
from loading.zoo import (
    MIXED,
    TEXT_MODELS,
    WINDOW,
    assert_close,
    build,
    logits_of,
    over_windows,
    saved,
    signals,
)
from sentence_transformers import CrossEncoder, SentenceTransformer, models
from torch import nn

import shiftguard as sg

from helpers import as_picture, images, texts, tokenizer

DECODERS = ["gpt2", "gpt_neox", "opt", "bloom", "llama", "qwen2", "qwen3", "mistral", "gemma"]


def padding_on(side):
    words = tokenizer()
    words.padding_side = side
    return words


@pytest.mark.parametrize(
    ("kind", "side"),
    [*((x, "right") for x in TEXT_MODELS), *((x, "left") for x in (*DECODERS, "xlnet", "bert"))],
)
def test_a_classifier_gives_its_own_logits(kind, side):
    model, words = build(kind), padding_on(side)
    assert_close(signals(model, preprocess=words).logits, over_windows(logits_of(model, words)))


@pytest.mark.parametrize(
    ("kind", "padding"),
    [("bert", "right"), ("gpt2", "right"), ("xlnet", "left"), ("fnet", "none")],
)
def test_texts_are_padded_wherever_that_is_harmless(kind, padding, tmp_path):
    model, words = build(kind), padding_on("left")
    sg.Guard(model, preprocess=words, detector=None).save(tmp_path)
    guard = sg.load(tmp_path, model)
    assert guard.model.modality.padding == padding
    assert_close(guard(MIXED).logits, over_windows(logits_of(model, words)))


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize("pad_token", ["[PAD]", None])
def test_a_decoder_needs_no_padding_token(kind, pad_token, tmp_path):
    model, words = build(kind, pad_token_id=None), tokenizer()
    words.pad_token = pad_token
    sg.Guard(model, preprocess=words, detector=None).save(tmp_path)
    assert_close(sg.load(tmp_path, model)(MIXED).logits, over_windows(logits_of(model, words)))
    assert model.config.pad_token_id is None


SPELT = ["cat [SEP] dog", "red", "[CLS] cat [PAD] [UNK]", "dog [SEP] [SEP] red [SEP]", *MIXED]


@pytest.mark.parametrize("kind", ["bert", "xlnet", "gpt2", "bart", "t5"])
def test_special_tokens_in_a_text_are_read_as_the_tokenizer_reads_them(kind, tmp_path):
    model, words = build(kind), tokenizer()
    words.add_special_tokens({"cls_token": "[CLS]"})
    expected = over_windows(logits_of(model, words), SPELT)
    assert_close(signals(model, SPELT, preprocess=words).logits, expected)
    sg.Guard(model, preprocess=words, detector=None).save(tmp_path)
    assert_close(sg.load(tmp_path, model)(SPELT).logits, expected)


def test_a_tokenizer_may_take_special_tokens_for_text():
    model, words = build("bert"), tokenizer()
    words.split_special_tokens = True
    expected = over_windows(logits_of(model, words), SPELT[:2])
    assert_close(signals(model, SPELT[:2], preprocess=words).logits, expected)
    assert not torch.allclose(expected, signals(model, SPELT[:2], preprocess=tokenizer()).logits)


def test_another_models_tokenizer_is_named_as_the_cause():
    with pytest.raises(sg.ShiftguardError, match=r"embeddings for 5 tokens.*Pass the tokenizer"):
        signals(build("bert", vocab_size=5), preprocess=tokenizer())


def test_the_default_fits_a_classifier_without_a_state_for_each_token():
    sizes = {"d_model": 16, "n_head": 2, "d_head": 8, "d_inner": 16, "block_sizes": [1, 1]}
    funnel = hf.FunnelForSequenceClassification(hf.FunnelConfig(vocab_size=48, **sizes)).eval()
    config = peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=3)
    for model in (funnel, peft.get_peft_model(build("bert"), config).eval()):
        guard = sg.Guard(model, preprocess=tokenizer()).fit(texts(200)[0])
        assert_close(guard(MIXED).logits, over_windows(logits_of(model, tokenizer())))


def test_the_default_reads_the_tokens_of_xlnets_language_model():
    guard = sg.Guard(build("xlnet", hf.AutoModelForCausalLM), preprocess=tokenizer())
    assert guard.fit(texts(100)[0]).detector.explains


def test_xlnet_gets_its_token_types():
    from tokenizers import processors

    model, words = build("xlnet"), padding_on("left")
    words.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
    words.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="$A:0 [SEP]:0 [CLS]:2", special_tokens=[("[CLS]", 3), ("[SEP]", 1)]
    )
    assert_close(signals(model, preprocess=words).logits, over_windows(logits_of(model, words)))


@pytest.mark.parametrize("kind", ["roberta", "camembert", "xlm-roberta", "mpnet", "data2vec-text"])
def test_positions_may_start_after_the_padding_index(kind):
    from tokenizers import processors

    model, words = (
        build(kind, pad_token_id=1, max_position_embeddings=WINDOW + 2),
        tokenizer(10**30),
    )
    words.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [PAD]", special_tokens=[("[CLS]", 3), ("[PAD]", 0)]
    )
    assert_close(signals(model, preprocess=words).logits, over_windows(logits_of(model, words)))


@pytest.mark.parametrize(
    ("kind", "auto"),
    [
        *((x, hf.AutoModel) for x in ("bert", "mpnet", "xlnet", "convbert")),
        *((x, hf.AutoModelForMaskedLM) for x in ("roberta", "distilbert")),
        *((x, hf.AutoModelForCausalLM) for x in ("gpt2", "llama")),
        *((x, hf.AutoModelForSeq2SeqLM) for x in ("t5", "bart")),
        ("t5", hf.AutoModelForTextEncoding),
    ],
)
def test_an_encoder_or_generator_gives_the_mean_of_its_states(kind, auto, tmp_path):
    model, words = build(kind, auto), padding_on("left")
    stack = model.get_encoder() if model.config.is_encoder_decoder else model.base_model
    expected = over_windows(lambda x: stack(**words(x, return_tensors="pt"))[0][0].mean(0))
    assert_close(signals(saved(tmp_path, model), preprocess=words).features, expected)


@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("DPRContextEncoder", "pooler_output"),
        ("CLIPTextModel", "pooler_output"),
        ("CLIPTextModelWithProjection", "text_embeds"),
    ],
)
def test_an_encoder_with_an_embedding_of_its_own_gives_that(name, field, tmp_path):
    kind, words = getattr(hf, name), tokenizer()
    tokens = {"vocab_size": 48, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 3}
    model = kind(kind.config_class(**TEXT_MODELS["bert"], **tokens)).eval()
    expected = over_windows(lambda x: model(**words(x, return_tensors="pt"))[field][0])
    sg.Guard(saved(tmp_path / "model", model, words), detector=None).save(tmp_path / "guard")
    assert_close(signals(sg.load(tmp_path / "guard")).features, expected)


class OwnHead(hf.BertPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.bert, self.out = hf.BertModel(config), nn.Linear(16, 3)

    def forward(self, input_ids, attention_mask):
        return self.out(self.bert(input_ids, attention_mask)[0].mean(1))  # over the padding too


def test_a_users_own_head_on_a_backbone_is_the_answer():
    model, words = OwnHead(build("bert").config).eval(), tokenizer()
    expected = over_windows(lambda x: model(**words(x, return_tensors="pt"))[0])
    assert_close(signals(model, preprocess=words).logits, expected)


def sentence_model(folder, mode="mean", after=(), kind="bert", pools_prompt=True, **options):
    first = models.Transformer(str(saved(folder, build(kind, hf.AutoModel), tokenizer())))
    first.max_seq_length = 12
    pooling = models.Pooling(16, pooling_mode=mode, include_prompt=pools_prompt)
    return SentenceTransformer(modules=[first, pooling, *after], device="cpu", **options)


PROMPT = {"prompts": {"query": "alpha beta ", "other": "zeta "}, "default_prompt_name": "query"}
SENTENCE_MODELS = {
    **{x: lambda x=x: {"mode": x} for x in ("cls", "max", "mean_sqrt_len_tokens", "weightedmean")},
    "last-of-a-decoder": lambda: {"mode": "lasttoken", "kind": "llama", **PROMPT},
    "left-padded": lambda: {"mode": ("weightedmean", "cls", "lasttoken"), "kind": "xlnet"},
    "prompt": lambda: PROMPT,
    "prompt-not-pooled": lambda: {"pools_prompt": False, **PROMPT},
    "truncated": lambda: {"after": [models.Normalize()], "truncate_dim": 5},
    "dense": lambda: {"after": [models.Dense(16, 8), models.Normalize()], "kind": "mpnet"},
    "deep": lambda: {
        "after": [
            models.Normalize(),
            models.Dense(16, 8, bias=False, activation_function=nn.GELU()),
            models.LayerNorm(8),
            models.Dense(8, 8, activation_function=nn.Identity()),
        ]
    },
}


@pytest.mark.parametrize("name", SENTENCE_MODELS)
def test_sentence_transformers_give_their_own_embeddings(name, tmp_path):
    model = sentence_model(tmp_path / "base", **SENTENCE_MODELS[name]())
    model.save(str(tmp_path / "model"), create_model_card=False)
    repeated = 4 if model.default_prompt_name else 2
    expected = over_windows(
        lambda x: model.encode(x, convert_to_tensor=True), room=12 - repeated, repeated=repeated
    )
    for given in (model, tmp_path / "model"):
        sg.Guard(given, detector=None).save(tmp_path / "guard")
        guard = sg.load(tmp_path / "guard", model if given is model else None)
        assert_close(signals(guard).features, expected)


def test_a_sentence_model_with_other_layers_is_noticed_or_refused(tmp_path):
    model = sentence_model(tmp_path / "base", after=[models.Dense(16, 8)])
    sg.Guard(model).fit(texts(100)[0]).save(tmp_path / "guard")
    model[2].linear.weight.data += 1
    with pytest.raises(sg.ShiftguardError, match="layers after it"):
        sg.load(tmp_path / "guard", model)
    with pytest.raises(sg.ShiftguardError, match="LSTM"):
        sg.Guard(SentenceTransformer(modules=[model[0], models.LSTM(16, 8), model[1]]))


def test_a_cross_encoder_gives_its_own_scores(tmp_path):
    model, words = build("bert"), tokenizer()
    guarded = signals(CrossEncoder(str(saved(tmp_path, model, words)), device="cpu"))
    assert_close(guarded.logits, over_windows(logits_of(model, words)))


def adapted(base, auto, config, **options):
    model = peft.get_peft_model(auto.from_pretrained(base, **options), config)
    for weight in model.parameters():
        if weight.requires_grad:
            nn.init.normal_(weight, std=0.3)
    return model.eval()


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("bert", lambda: peft.LoraConfig(task_type="SEQ_CLS")),
        ("roberta", lambda: peft.IA3Config(task_type="SEQ_CLS")),
        ("llama", lambda: peft.LoraConfig(task_type="SEQ_CLS", use_dora=True)),
        ("bert", lambda: peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=3)),
    ],
)
def test_peft_classifiers_give_their_own_logits(kind, config, tmp_path):
    words = tokenizer()
    base = saved(tmp_path / "base", build(kind, hf.AutoModel), words)
    model = adapted(base, hf.AutoModelForSequenceClassification, config(), num_labels=5)
    expected = over_windows(logits_of(model, words))
    assert_close(signals(model, preprocess=words).logits, expected)
    sg.Guard(saved(tmp_path / "adapter", model), detector=None).save(tmp_path / "guard")
    assert_close(sg.load(tmp_path / "guard")(MIXED).logits, expected)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.set_adapter("second"),
        lambda model: model.base_model.disable_adapter_layers(),
        lambda model: [x.scale_layer(2) for x in model.modules() if hasattr(x, "scale_layer")],
    ],
)
def test_an_adapter_that_is_switched_or_scaled_is_another_model(change, tmp_path):
    config = peft.LoraConfig(init_lora_weights=False)
    model = peft.get_peft_model(build("bert"), config)
    model.add_adapter("second", config)
    guard = sg.Guard(model, preprocess=tokenizer(), detector=None)
    guard.save(tmp_path)
    assert_close(sg.load(tmp_path, model)(MIXED).logits, guard(MIXED).logits)
    change(model)
    with pytest.raises(sg.ShiftguardError, match=r"differ.*active_adapters"):
        sg.load(tmp_path, model)


def test_an_adapter_may_come_back_under_another_name(tmp_path):
    base = saved(tmp_path / "base", build("bert"), tokenizer())
    model = hf.AutoModelForSequenceClassification.from_pretrained(base)
    model = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False), "mine")
    guard = sg.Guard(model, detector=None)
    guard.save(tmp_path / "guard")
    again = sg.load(tmp_path / "guard", saved(tmp_path / "adapters", model) / "mine")
    assert_close(again(MIXED).logits, guard(MIXED).logits)


@pytest.mark.parametrize(
    ("kind", "auto", "task"),
    [("bert", hf.AutoModel, None), ("llama", hf.AutoModelForCausalLM, "CAUSAL_LM")],
)
def test_peft_encoders_give_their_adapted_states(kind, auto, task, tmp_path):
    words = tokenizer()
    base = saved(tmp_path / "base", build(kind, auto), words)
    model = adapted(base, auto, peft.LoraConfig(task_type=task))

    def mean(text):
        inputs = words(text, return_tensors="pt")
        return model(**inputs, output_hidden_states=True).hidden_states[-1][0].mean(0)

    for given in (model, saved(tmp_path / "adapter", model)):
        assert_close(signals(sg.Guard(given).fit(texts(100)[0])).features, over_windows(mean))


VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VIT |= {"intermediate_size": 16, "image_size": 16, "patch_size": 4}
STAGES = {"hidden_sizes": [8, 8], "depths": [1, 1]}
FOUR = {"hidden_sizes": [8] * 4, "depths": [1] * 4}
POOLED = {
    "class token": lambda output: output.last_hidden_state[:, 0],
    "patches": lambda output: output.last_hidden_state.mean(1),
    "map": lambda output: output.last_hidden_state.mean((2, 3)),
    "pooler": lambda output: output.pooler_output.flatten(1),
    "projection": lambda output: output.image_embeds,
}
IMAGE_ENCODERS = [
    ("ViTModel", VIT, "class token"),
    ("DeiTModel", VIT, "class token"),
    ("ViTMSNModel", VIT, "class token"),
    ("IJepaModel", VIT, "patches"),
    ("SiglipVisionModel", VIT | {"vision_use_head": False}, "patches"),
    ("SiglipVisionModel", VIT, "pooler"),
    ("Dinov2Model", VIT, "pooler"),
    ("BeitModel", VIT, "pooler"),
    ("CLIPVisionModel", VIT, "pooler"),
    ("CLIPVisionModelWithProjection", VIT, "projection"),
    ("ConvNextModel", STAGES | {"num_stages": 2}, "pooler"),
    ("PoolFormerModel", FOUR, "map"),
]


@pytest.mark.parametrize(("name", "sizes", "pooled"), IMAGE_ENCODERS)
def test_an_image_encoder_is_pooled_as_its_library_does(name, sizes, pooled, tmp_path):
    kind, pictures = getattr(hf, name), list(map(as_picture, images(3)[0]))
    model = kind(kind.config_class(**sizes)).eval()
    processor = hf.ViTImageProcessor(size={"height": 16, "width": 16})
    with torch.no_grad():
        expected = POOLED[pooled](model(**processor(pictures, return_tensors="pt")))
    sg.Guard(saved(tmp_path / "model", model, processor), detector=None).save(tmp_path / "guard")
    assert_close(signals(sg.load(tmp_path / "guard"), pictures).features, expected)
