"""A linear head learnt from labelled features."""

import warnings

import torch
from torch import Tensor

from shiftguard.core import Head

# Features are scaled to this length, so that the penalty means the same for every model.
_LENGTH = 10.0


class NamedProbe(Head, tag="named-probe"):
    """A probe of the classes that the user named, which a later fit keeps."""


def fit_probe(features: Tensor, labels: Tensor) -> Head:
    """Logistic regression. Every class from 0 to the largest label must have a row."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    values = features.cpu().to(torch.float64, copy=True)
    values -= (mean := values.mean(0))
    values *= (scale := _LENGTH / (values.norm() / len(values) ** 0.5).clamp_min(1e-30))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "The number of unique classes")
        fit = LogisticRegression(max_iter=300).fit(values.numpy(), labels.cpu())
    weight, bias = torch.tensor(fit.coef_) * scale, torch.tensor(fit.intercept_)
    if len(weight) == 1:
        weight, bias = torch.cat([-weight, weight]) / 2, torch.cat([-bias, bias]) / 2
    return Head(weight.to(features).contiguous(), (bias - weight @ mean).to(features))
