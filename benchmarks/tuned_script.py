"""What a good engineer writes by hand: ONNX Runtime, parallel decoding, and texts sorted by length.

Its detector is the cheapest there is, and it has no threshold and no monitor.
"""

import os

import numpy as np
import onnxruntime
import pandas as pd
import timm
import torch
from scipy.special import logsumexp
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from shiftguard.models.accelerate.conversion import PASS_OPSET, traced

from common import cached, timm_model


def bare_session(name, module, example):
    """In the operator set that the guard's own graph has, with the runtime's default options."""

    def graph():
        from onnxscript import ir

        axes = [{0: "batch", 1: "tokens"} if x.ndim == 2 else {0: "batch"} for x in example]
        exported = traced(module(), example, dynamic_shapes=axes, opset_version=PASS_OPSET).model
        return ir.to_proto(exported).SerializeToString()

    session = onnxruntime.InferenceSession(cached(f"onnx-{name.replace('/', '_')}", graph))
    names = [x.name for x in session.get_inputs()]
    first = [session.get_outputs()[0].name]
    return lambda *arrays: session.run(first, dict(zip(names, arrays, strict=True)))[0]


class ImageScript:
    def __init__(self, name):
        config = timm.data.resolve_model_data_config(timm_model(name))
        self.transform = timm.data.create_transform(**config)
        self.run = bare_session(name, lambda: timm_model(name), [torch.zeros(2, 3, 224, 224)])

    def score(self, folder, batch_size=8):
        loader = DataLoader(
            ImageFolder(folder, self.transform), batch_size, num_workers=os.cpu_count()
        )
        return np.concatenate([-logsumexp(self.run(images.numpy()), 1) for images, _ in loader])


class TextScript:
    def __init__(self, name, classifies=True):
        kind = AutoModelForSequenceClassification if classifies else AutoModel
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        example = [torch.ones(2, 9, dtype=torch.int64) for _ in range(2)]
        self.run = bare_session(name, lambda: kind.from_pretrained(name).eval(), example)

    def tokens(self, texts):
        found = self.tokenizer(texts, padding=True, truncation=True, return_tensors="np")
        return found["input_ids"], found["attention_mask"]

    def score(self, file, batch_size=8):
        texts = pd.read_json(file, lines=True).text
        order = texts.str.len().sort_values().index
        batches = DataLoader(texts[order].tolist(), batch_size)
        scores = np.concatenate([-logsumexp(self.run(*self.tokens(x)), 1) for x in batches])
        return scores[np.argsort(order)]
