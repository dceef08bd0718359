"""The level of a zero-shot classifier's logits, which says nothing: SigLIP's are mostly below 0."""

from shiftguard.core import Reference
from shiftguard.core.concepts import ConceptHead

_ROWS = 10_000


def logit_lift(data: Reference) -> float:
    """What methods that need a positive top logit add to each. It is 0 for any other head.

    It takes the common bias off, and adds what the normal rows' top logits then lack to 1.
    """
    if not isinstance(data.head, ConceptHead):
        return 0.0
    lowest = data.sample(_ROWS).map(lambda signals: signals.z.amax(1)).min()
    return max(-float(data.head.bias[0]), 1 - float(lowest))
