"""T3A."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from shiftguard.adapters._shared.terms import class_vectors, entropy
from shiftguard.adapters.base import HeadAdapter, State
from shiftguard.core import Signals
from shiftguard.parts import Count


class T3a(HeadAdapter):
    """T3A: replaces the head by prototypes of the stream's most confident features.

    Iwasawa and Matsuo, "Test-Time Classifier Adjustment Module for Model-Agnostic Domain
    Generalization", NeurIPS 2021. Each class keeps as supports the M features of lowest entropy
    that the model's head gave to it, starting from the head's own rows.

        c_j = unit(Σ unit(supports of j))       z'_j = h·c_j

    The logits change scale, so confidences and logit-based scores lose their meaning.

    Args:
        supports: M. It stores K·M features. Default 20.

    Raises:
        UnsoundError: As `HeadAdapter` does.
    """

    name = "t3a"
    supports: Count = 20

    def initial_state(self) -> State:
        vectors = class_vectors(self.head)
        classes, width = vectors.shape
        state = {
            "supports": vectors.new_zeros(classes, self.supports, width),
            "entropies": vectors.new_full((classes, self.supports), torch.inf),  # inf is empty
            "prototypes": torch.zeros_like(vectors),
        }
        for part in vectors.split(1024):
            every = torch.ones_like(part[:, 0], dtype=torch.bool)
            state = self.learn(state, Signals(part, self.head(part)), every)
        return state

    def learn(self, state: State, signals: Signals, rows: Tensor) -> State:
        # Each row works out the new supports of its own class, so no other class is touched.
        labels, slots = signals.z.argmax(1), self.supports
        offered = torch.where(rows & (labels[:, None] == labels), entropy(signals.z), torch.inf)
        entropies, chosen = torch.cat([state["entropies"][labels], offered], 1).topk(
            slots, largest=False
        )
        old = state["supports"][labels[:, None], chosen.clamp_max(slots - 1)]
        new = F.normalize(signals.features, dim=1).to(old.dtype)[(chosen - slots).clamp_min(0)]
        supports = torch.where((chosen < slots)[..., None], old, new)
        supports = torch.where(entropies.isfinite()[..., None], supports, 0)
        prototypes = F.normalize(supports.sum(1), dim=1)
        changed = {"supports": supports, "entropies": entropies, "prototypes": prototypes}
        return {
            name: x.index_put((labels,), changed[name].to(x.dtype)) for name, x in state.items()
        }

    def answer(self, state: State, signals: Signals) -> Signals:
        prototypes = state["prototypes"].to(signals.features.dtype)
        return replace(signals, logits=signals.features @ prototypes.T)
