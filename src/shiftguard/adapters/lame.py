"""LAME."""

from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from shiftguard.adapters.base import HeadAdapter, State
from shiftguard.core import Signals
from shiftguard.core.stats.precision import on_host
from shiftguard.models import TappedModel
from shiftguard.parts import Count


class Lame(HeadAdapter):
    """LAME: makes the answers of similar rows agree. It helps only if a batch holds few classes.

    Boudiaf et al., "Parameter-free Online Test-time Adaptation", arXiv 2201.05718.

        Y ← softmax(ln p + G·Y) until it settles,  with G the affinities between the batch's rows

    The logits that it returns are ln Y. Nothing is kept between batches.

    Args:
        affinity: G links each row to its nearest "neighbours", the default, or is an "rbf" or
            "linear" kernel of the unit features.
        neighbours: How many are linked, or set the width of "rbf". Default 5.

    Raises:
        UnsoundError: The stream starts with a single row, or the model has no classes that exclude
            each other.
    """

    name = "lame"
    affinity: Literal["neighbours", "rbf", "linear"] = "neighbours"
    neighbours: Count = 5

    def bind(self, model: TappedModel) -> None:
        model.softmax_classes(self.name)

    def answer(self, state: State, signals: Signals) -> Signals:
        finite = signals.finite()
        if self.is_lone_row(len(signals)) or finite.sum() < 2:
            return signals
        graph = self._graph(F.normalize(on_host(signals.features[finite]), dim=1))
        evidence = (on_host(signals.z[finite]).softmax(1) + 1e-10).log()
        beliefs, before = evidence.softmax(1), torch.inf
        for done in range(100):
            support = evidence + graph @ beliefs
            beliefs = support.softmax(1)
            energy = -float(support.logsumexp(1).sum())  # Σ Y·(ln Y − support)
            if done > 1 and abs(energy - before) <= 1e-8 * abs(before):
                break
            before = energy
        logits = support.log_softmax(1).to(signals.z)
        return replace(signals, logits=signals.z.index_put((finite,), logits))

    def _graph(self, unit: Tensor) -> Tensor:
        cosines = unit @ unit.T
        if self.affinity == "linear":
            return cosines
        if self.affinity == "rbf":
            squares = (2 - 2 * cosines).clamp_min(0)
            reach = squares.kthvalue(min(self.neighbours, len(unit))).values.sqrt().mean()
            return (-squares / (2 * reach.square()).clamp_min(1e-12)).exp()
        nearest = cosines.fill_diagonal_(-2).topk(min(self.neighbours, len(unit) - 1)).indices
        links = torch.zeros_like(cosines).scatter_(1, nearest, 1)
        return (links + links.T) / 2

    @property
    def revision(self) -> None:
        return None
