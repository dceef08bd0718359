"""An ensemble that judges a text's sentences too."""

import torch
from torch import Tensor

from shiftguard.core import Ragged, Signals
from shiftguard.detectors.auto.ensemble import Ensemble
from shiftguard.detectors.auto.sentences import BySentence
from shiftguard.modalities.text.explanation import WithSentence
from shiftguard.modalities.text.sentences import Habits
from shiftguard.models import Need, TappedModel
from shiftguard.models.by_sentence import SENTENCE_FACTS, SENTENCES, sentence_needs
from shiftguard.parts import fitted


class SentenceEnsemble(Ensemble):
    """For other inputs than texts, and for signals without sentences, it is a plain ensemble."""

    sentences: BySentence | None = fitted()

    def needs(self, model: TappedModel) -> tuple[Need, ...]:
        reads = self.sentences or not self.members
        habits = Habits(*self.sentences.habits if self.sentences else ())
        return (*super().needs(model), *(sentence_needs(model, habits) if reads else ()))

    def forward(self, signals: Signals) -> Tensor:
        if self.sentences is None or SENTENCES not in signals.extras:
            return super().forward(signals)
        lift = self._lift(signals)
        score: Tensor = self.sentences(self._bounded(signals, self._scaled(signals)), signals)
        return score + lift

    def contributions(self, signals: Signals) -> dict[str, Tensor]:
        found = super().contributions(signals)
        if self.sentences is None or SENTENCES not in signals.extras:
            return found
        whole = self._bounded(signals, self._scaled(signals))
        return found | {"an unusual sentence": self.sentences(whole, signals) - whole}

    @property
    def explains(self) -> bool:
        return self.sentences is not None or super().explains

    def explain(self, signals: Signals) -> Ragged:
        """Of a text with several sentences, the oddest is named."""
        if self.sentences is None or SENTENCES not in signals.extras:
            return super().explain(signals)
        each, marks = self.sentences.each(signals), signals.ragged(SENTENCE_FACTS)
        firsts = each.lengths.cumsum(0) - each.lengths
        oddest = torch.stack([x.argmax() for x in each.values.split(each.lengths.tolist())])
        spans = marks.values[firsts + oddest, :2] * (each.lengths > 1)[:, None]
        if not super().explains:
            return WithSentence(each.values[:0], torch.zeros_like(firsts), spans)
        tokens = super().explain(signals)
        return WithSentence(tokens.values, tokens.lengths, spans)
