"""Tiny dual encoders with random weights, and what transformers itself computes with them."""

import string

import torch
import transformers as hf

from helpers import as_picture, images, tokenizer

NAMES = ["cat", "red dog", "one green bird", "fish"]
PROMPT = "alpha {} beta"
_SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
_TOKENS = {"vocab_size": 48, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 3}
KINDS = ["CLIP", "Siglip", "Siglip2", "MetaClip2", "ChineseCLIP", "AltCLIP", "VisionTextDual"]


def dual_encoder(kind="CLIP", seed=0):
    text = _SIZES | _TOKENS | {"num_hidden_layers": 1, "max_position_embeddings": 18}
    vision = _SIZES | {"num_hidden_layers": 3, "patch_size": 4}
    vision |= {"num_patches": 16} if kind == "Siglip2" else {"image_size": 16}
    text |= {"max_position_embeddings": 64} if kind == "Siglip2" else {}
    if kind == "VisionTextDual":
        halves = hf.ViTConfig(**vision), hf.BertConfig(**text)
        config = hf.VisionTextDualEncoderConfig.from_vision_text_configs(*halves, projection_dim=12)
        kind = "VisionTextDualEncoder"
    else:
        projection = {} if kind.startswith("Siglip") else {"projection_dim": 12}
        config = getattr(hf, f"{kind}Config")(text_config=text, vision_config=vision, **projection)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        model = getattr(hf, f"{kind}Model")(config).eval()
        for weight in model.parameters():  # or all inputs would get nearly one embedding
            weight += 0.2 * torch.randn_like(weight)
        model.logit_scale.fill_(3.0)
        if kind.startswith("Siglip"):
            model.logit_bias.fill_(-7.0)
    return model


def image_processor(kind="CLIP"):
    if kind == "Siglip2":
        return hf.Siglip2ImageProcessor(patch_size=4, max_num_patches=16)
    return hf.SiglipImageProcessor(size={"height": 16, "width": 16})


def tokenizer_for(kind):
    if kind != "Siglip2":
        return tokenizer()
    # transformers loads this model's files with this class, whichever they name.
    letters = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", *string.ascii_lowercase]
    return hf.Siglip2Tokenizer({x: at for at, x in enumerate(letters)}, model_max_length=64)


def processor(kind="CLIP"):
    return hf.CLIPProcessor(image_processor(kind), tokenizer_for(kind))


def saved(folder, kind="CLIP"):
    dual_encoder(kind).save_pretrained(folder)
    processor(kind).save_pretrained(folder)
    return folder


def pictures(rows, seed=0):
    return list(map(as_picture, images(rows, seed)[0]))


def own_output(kind, texts, shown, model=None):
    padding = "max_length" if kind.startswith("Siglip") else True
    tokens = tokenizer_for(kind)(texts, padding=padding, return_tensors="pt")
    with torch.no_grad():
        pixels = image_processor(kind)(shown, return_tensors="pt")
        return (model or dual_encoder(kind))(**tokens, **pixels)
