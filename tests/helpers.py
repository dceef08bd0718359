"""Tiny models and data for the tests. Nothing here needs a download."""

import copy
from collections import OrderedDict
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

from shiftguard.core.head import Head
from shiftguard.core.signals import Signals
from shiftguard.detectors import Reference

CLASSES = 4
TOPICS = [
    "cat dog horse bird fish mouse sheep goat".split(),  # noqa: SIM905
    "red green blue black white pink grey brown".split(),  # noqa: SIM905
    "one two three four five six seven eight".split(),  # noqa: SIM905
    "run walk jump swim fly sit sleep eat".split(),  # noqa: SIM905
]
FOREIGN = "alpha beta gamma delta epsilon zeta eta theta".split()  # noqa: SIM905


def oracle(name):
    return load_file(Path(__file__).parent / "oracles" / f"{name}.safetensors")


def oracle_model(tensors):
    """The network of every adapter's oracle."""
    layers = {
        "fc1": nn.Linear(16, 32),
        "ln1": nn.LayerNorm(32),
        "gelu": nn.GELU(),
        "fc2": nn.Linear(32, 24),
        "fc_norm": nn.LayerNorm(24),
        "head": nn.Linear(24, 20),
    }
    model = nn.Sequential(OrderedDict(layers)).double()
    model.load_state_dict({name: tensors[f"model.{name}"] for name in model.state_dict()})
    return model


def generator(seed):
    return torch.Generator().manual_seed(seed)


def images(rows, seed=0, size=16):
    """Noisy copies of one pattern for each class, with their labels."""
    patterns = F.interpolate(torch.randn(CLASSES, 3, 4, 4, generator=generator(99)), size)
    random = generator(seed)
    labels = torch.randint(CLASSES, (rows,), generator=random)
    return patterns[labels] + torch.randn(rows, 3, size, size, generator=random), labels


def texts(rows, seed=0):
    """Words of one topic for each class, with their labels."""
    random = np.random.default_rng(seed)
    labels = random.integers(CLASSES, size=rows)
    return [" ".join(random.choice(TOPICS[x], random.integers(5, 12))) for x in labels], labels


def blobs(rows, classes=5, width=12, seed=0, dtype=torch.float32):
    """Non-negative features around class centres, their labels, and a head that fits them."""
    centres = 2 * torch.randn(classes, width, generator=generator(98), dtype=dtype)
    random = generator(seed)
    labels = torch.randint(classes, (rows,), generator=random)
    features = (centres[labels] + torch.randn(rows, width, generator=random, dtype=dtype)).relu()
    head = nn.Linear(width, classes, dtype=dtype).requires_grad_(False)
    head.weight.copy_(centres.relu() / 4)
    head.bias.copy_(-centres.relu().square().sum(1) / 8)
    return features, labels, head


def linear(weight, bias):
    head = nn.Linear(*weight.shape[::-1]).requires_grad_(False)
    head.load_state_dict({"weight": weight, "bias": bias})
    return head


def reference(features, labels, weight, bias):
    head = Head(weight, bias)
    return Reference.of(Signals(features, head(features)), labels, head)


def signals(data, features):
    return Signals(features, data.head(features))


def _trained(model, steps=60):
    optimiser = torch.optim.Adam(model.parameters(), 5e-3)
    for step in range(steps):
        x, y = images(32, seed=1000 + step)
        optimiser.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimiser.step()
    optimiser.zero_grad()
    return model.eval()


@cache
def _image_model(kind):
    with torch.random.fork_rng(), torch.inference_mode(False), torch.enable_grad():
        torch.manual_seed(0)
        if kind == "vit":
            from timm.models.vision_transformer import VisionTransformer

            options = {"embed_dim": 24, "depth": 2, "num_heads": 2, "num_classes": CLASSES}
            return _trained(VisionTransformer(16, 4, **options))
        norm = nn.BatchNorm2d if kind == "cnn" else lambda width: nn.GroupNorm(2, width)
        return _trained(
            nn.Sequential(
                *(nn.Conv2d(3, 8, 3, 2, 1), norm(8), nn.ReLU(inplace=True)),
                *(nn.Conv2d(8, 24, 3, 2, 1), norm(24), nn.ReLU(inplace=True)),
                *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1), nn.Linear(24, CLASSES)),
            )
        )


def image_model(kind="cnn"):
    """A trained classifier of `images`: "cnn" (BatchNorm), "group-norm" or "vit"."""
    return copy.deepcopy(_image_model(kind))


def tokenizer(window=16):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    words = ["[PAD]", "[SEP]", "[UNK]", "[CLS]", *(w for t in TOPICS for w in t), *FOREIGN]
    backend = Tokenizer(models.WordLevel({w: i for i, w in enumerate(words)}, unk_token="[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]", special_tokens=[("[CLS]", 3), ("[SEP]", 1)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="[PAD]",
        eos_token="[SEP]",
        unk_token="[UNK]",
        model_max_length=window,
    )


def _brief(generator):
    generator.generation_config.max_new_tokens = 6  # with random weights it would never stop
    return generator.eval()


def text_model(kind="classifier", **options):
    """Random weights: "classifier", "encoder", "seq2seq", "causal" or "causal-classifier"."""
    import transformers as hf

    tokens = {"vocab_size": 48, "pad_token_id": 0, "eos_token_id": 1}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        if kind == "seq2seq":
            sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
            config = hf.T5Config(**sizes, **tokens, decoder_start_token_id=0, **options)
            return _brief(hf.T5ForConditionalGeneration(config))
        if kind.startswith("causal"):
            sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32, "bos_token_id": 3}
            config = hf.GPT2Config(**sizes, **tokens, **{"num_labels": CLASSES, **options})
            if kind == "causal":
                return _brief(hf.GPT2LMHeadModel(config))
            return hf.GPT2ForSequenceClassification(config).eval()
        sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = hf.BertConfig(
            **sizes,
            **tokens,
            intermediate_size=32,
            max_position_embeddings=32,
            initializer_range=0.3,
            **{"num_labels": CLASSES, **options},
        )
        return (hf.BertModel if kind == "encoder" else hf.BertForSequenceClassification)(
            config
        ).eval()


def as_picture(tensor):
    return Image.fromarray((tensor * 32 + 128).clamp(0, 255).byte().permute(1, 2, 0).numpy())


def picture_transform():
    """Undoes `as_picture`."""
    from torchvision import transforms

    normalise = transforms.Normalize([128 / 255] * 3, [32 / 255] * 3)
    return transforms.Compose([transforms.Resize((16, 16)), transforms.ToTensor(), normalise])


def image_folder(folder, rows, seed=0):
    for number, (image, label) in enumerate(zip(*images(rows, seed), strict=True)):
        (folder / str(int(label))).mkdir(parents=True, exist_ok=True)
        as_picture(image).save(folder / str(int(label)) / f"{number:04}.png")
    return folder


@dataclass(frozen=True)
class Setting:
    """A model with data for it."""

    kind: str

    @property
    def is_text(self):
        return self.kind not in ("cnn", "group-norm", "vit")

    def model(self):
        return text_model(self.kind) if self.is_text else image_model(self.kind)

    def options(self):
        return {"preprocess": tokenizer()} if self.is_text else {}

    def data(self, rows, seed=0):
        return (texts if self.is_text else images)(rows, seed)[0]

    def with_bad_row(self, data, at):
        if self.is_text:
            return [*data[:at], " ", *data[at:]]
        return torch.cat([data[:at], torch.full_like(data[:1], torch.nan), data[at:]])


def assert_same_verdicts(first, second, rows=slice(None), tolerance=1e-4):
    """`rows` picks, from the second, those that the first has."""
    for name in ("logits", "score"):
        ours, theirs = getattr(first, name), getattr(second, name)
        assert (ours is None) == (theirs is None)
        if ours is not None:
            scale = float(ours.nan_to_num(0, 0, 0).abs().max())
            torch.testing.assert_close(
                ours, theirs[rows], rtol=tolerance, atol=tolerance * scale, equal_nan=True
            )
