"""The head of a zero-shot classifier."""

from torch import Tensor

from shiftguard.core.head import Head


class ConceptHead(Head, tag="concept-head"):
    """Each row is a class name's text embedding, times the model's logit scale."""

    negatives: Tensor | None = None  # [names, width]: the same, of names that are no class
