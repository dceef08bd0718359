"""What users write today: a DataLoader, the eager model and pytorch-ood."""

import pandas as pd
import timm
import torch
from pytorch_ood.detector import EnergyBased, Mahalanobis
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from common import timm_model

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class ImageScript:
    def __init__(self, name, features, labels):
        self.model = timm_model(name).to(DEVICE)
        self.transform = timm.data.create_transform(
            **timm.data.resolve_model_data_config(self.model)
        )
        self.energy = EnergyBased(self.model)
        self.mahalanobis = Mahalanobis(self.features)
        self.mahalanobis.fit_features(features.to(DEVICE), labels.to(DEVICE))

    def features(self, images):
        return self.model.forward_head(self.model.forward_features(images), pre_logits=True)

    def score(self, folder, detector, batch_size=64):
        loader = DataLoader(ImageFolder(folder, self.transform), batch_size, num_workers=2)
        return torch.cat([detector(images.to(DEVICE)).cpu() for images, _ in loader])


class TextScript:
    def __init__(self, name):
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModelForSequenceClassification.from_pretrained(name).to(DEVICE).eval()

    def score(self, file, batch_size):
        scores = []
        for texts in DataLoader(pd.read_csv(file).text.tolist(), batch_size):
            tokens = self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
            scores.append(EnergyBased.score(self.model(**tokens.to(DEVICE)).logits).cpu())
        return torch.cat(scores)
