"""The quantities that several adapters' formulas share. Each gives one value for each row."""

import math

from torch import Tensor
from torch.nn import functional as F

from shiftguard.core import Head


def cross_entropy(target_logits: Tensor, logits: Tensor) -> Tensor:
    return -(target_logits.softmax(1) * logits.log_softmax(1)).sum(1)


def symmetric_cross_entropy(first: Tensor, second: Tensor) -> Tensor:
    return (cross_entropy(first, second) + cross_entropy(second, first)) / 2


def entropy(logits: Tensor) -> Tensor:
    return cross_entropy(logits, logits)


def is_confident(logits: Tensor, limit: float) -> Tensor:
    """H < limit·ln K"""
    return entropy(logits.detach()) < limit * math.log(logits.shape[1])


def confidence_weight(logits: Tensor, margin: float) -> Tensor:
    """exp(margin·ln K − H), without a gradient."""
    return (margin * math.log(logits.shape[1]) - entropy(logits.detach())).exp()


def class_vectors(head: Head) -> Tensor:
    """The head's rows. A single logit, read as [0, w], points its two classes opposite ways."""
    single = head.classes == 2 and not head.weight[0].any()
    return head.weight - head.weight.mean(0) if single else head.weight


def class_directions(head: Head) -> Tensor:
    return F.normalize(class_vectors(head), dim=1)
