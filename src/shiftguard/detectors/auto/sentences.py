"""Judging a text sentence by sentence too, since a mean over all of it hides one that is odd.

With s_i the distance of each of its n sentences from the normal ones, a text gets

    max(max_i s_i − τ·log n,  mean_i s_i)

The normal s_i have a tail that falls as exp(−s/τ) or faster. So the largest of n passes a level
plus τ·log n no more often than one sentence passes that level, whatever n is.
"""

import math
from typing import Self

import torch
from torch import Tensor

from shiftguard.calibration.groups import first_occurrences
from shiftguard.core import Ragged, Reference, Signals
from shiftguard.core.stats.segments import row_maxima, row_means
from shiftguard.detectors.mahalanobis import MahalanobisPlusPlus
from shiftguard.modalities.text.sentences import LONGEST
from shiftguard.models.by_sentence import SENTENCE_FACTS, SENTENCES
from shiftguard.parts import Part

_MOST_SENTENCES, _FEWEST_SENTENCES, _FEWEST_TEXTS = 20_000, 40, 8
_FOLDS = 4
_EXCEPTIONS = 0.05  # the share of sentences that may break a habit
_EVENING = 0.3  # of τ
_SHORTEST_PART = 8  # tokens
_RARE = 0.025  # the share of the normal texts, at either end, whose lengths count as not seen
_MARGIN = 0.4  # in τ: the sentences get e^−margin of the false alarms, and less with few rows


class LengthScale(Part, tag="length-scale"):
    """Evens out the whole text's score over the lengths seen, since a short text is noisier."""

    fewest: int  # sentences
    most: int
    centre: float = 0.0  # of 1/√n
    level: float = 0.0
    slope: float = 0.0
    widening: float = 0.0  # of the log of the spread

    @classmethod
    def of(cls, seen: Tensor, counts: Tensor, scores: Tensor) -> Self:
        """`seen` are the counts of all normal texts. `scores` are of some that were set aside."""
        ends = seen.double().quantile(seen.new_tensor([_RARE, 1 - _RARE], dtype=torch.float64))
        scale = cls(math.ceil(ends[0]), max(math.ceil(ends[0]), math.floor(ends[1])))
        usual = scale.covers(counts)
        if usual.sum() < _FEWEST_TEXTS or len(counts[usual].unique()) < 2:
            return scale
        x, scores = counts[usual].double().rsqrt(), scores[usual].double()
        scale.centre, scale.level, x = float(x.mean()), float(scores.mean()), x - x.mean()
        scale.slope = _slope(x, scores, 0, float(scores.std()) / scale.centre)
        spread = (scores - scale.level - scale.slope * x).abs()
        # A few rows hardly show the tail. A mean of independent sentences would have a power of 1.
        power, spread = 0.6 * float(seen.median() > 1), spread / spread.mean().clamp_min(1e-12)
        scale.widening = _slope(x, spread, power / scale.centre, 0.2 / scale.centre)
        return scale

    def covers(self, counts: Tensor) -> Tensor:
        return (counts >= self.fewest) & (counts <= self.most)

    def forward(self, scores: Tensor, counts: Tensor) -> Tensor:
        if not (self.slope or self.widening):
            return scores
        x = counts.to(scores).rsqrt() - self.centre
        return self.level + (scores - self.level - self.slope * x) * (-self.widening * x).exp()


def _slope(x: Tensor, y: Tensor, expected: float, doubt: float) -> float:
    """By least squares on a centred x, with a normal prior of that mean and deviation."""
    slope = (x * y).sum() / x.square().sum()
    variance = (y - slope * x).var() / x.square().sum()
    return float(expected + (slope - expected) * doubt**2 / (doubt**2 + variance + 1e-30))


class BySentence(Part, tag="by-sentence"):
    """Its scores are on the scale of the whole text's."""

    distance: MahalanobisPlusPlus
    tail: float  # τ
    scale: float
    shift: float
    lengths: LengthScale
    mostly_single: bool  # then the whole text's score is made for one sentence, and suffices
    habits: tuple[int, int, int | None]  # the fields of `Habits`

    @classmethod
    def of(cls, data: Reference, known: Reference, scores: Tensor) -> Self | None:
        """`scores` are the whole texts', of the rows `known` among `data`. None for too few."""
        if SENTENCES not in data.first.extras or len(known) < _FEWEST_TEXTS:
            return None
        counts = data.map(lambda signals: signals.ragged(SENTENCES).lengths).cpu()
        aside = torch.isin(data.rows, known.rows)
        features, text = _distinct_sentences(data, counts)
        if len(text) < _FEWEST_SENTENCES or len(text.unique()) < _FEWEST_TEXTS:
            return None
        # A label describes a sentence only where that is the whole text.
        mostly_single = bool(counts.median() == 1)
        labels = data.labels[text] * mostly_single

        def fitted_on(chosen: Tensor) -> MahalanobisPlusPlus:
            return MahalanobisPlusPlus().fit(
                Reference.of(Signals(features[chosen]), labels[chosen])
            )

        # The rows that were set aside are one fold, so both kinds of score have seen as much.
        fold = torch.where(aside, 0, 1 + data.shuffled(1) % (_FOLDS - 1))[text]
        if len(fold.unique()) < 2:
            return None
        unseen = features.new_zeros(len(text))
        for part in (fold == x for x in fold.unique()):
            unseen[part] = _scores(fitted_on(~part), features[part])

        lengths, scores = LengthScale.of(counts, counts[aside], scores.cpu()), scores.cpu()
        usual = lengths.covers(counts[aside])
        own = unseen.cpu()[(fold == 0) & lengths.covers(counts)[text]]
        if min(len(own), int(usual.sum())) < _FEWEST_TEXTS:
            return None
        (level, spread), (own_level, own_spread) = map(
            _upper_half, (lengths(scores, counts[aside])[usual], own)
        )
        if not (spread > 0 and own_spread > 0):
            return None
        tail, scale = _tail(unseen), spread / own_spread
        margin = (_MARGIN + 3 / math.sqrt(int(usual.sum()))) * tail
        shift = level - scale * (own_level + margin)
        return cls(fitted_on(text >= 0), tail, scale, shift, lengths, mostly_single, _habits(data))

    def each(self, signals: Signals) -> Ragged:
        sentences = signals.ragged(SENTENCES)
        return Ragged(_scores(self.distance, sentences.values), sentences.lengths)

    def forward(self, whole: Tensor, signals: Signals) -> Tensor:
        """The whole text's score counts only at lengths for which it is known what is usual."""
        counts = signals.ragged(SENTENCES).lengths
        usual, evened = self.lengths.covers(counts), self.lengths(whole, counts)
        if not torch.compiler.is_compiling() and self.mostly_single and int(counts.max()) == 1:
            return evened  # type: ignore[no-any-return]
        each = self.each(signals)
        n, lengths = counts.to(each.values), self.lengths
        # τ errs on the high side, which would leave the shortest usual texts most of the alarms.
        evening = _EVENING * (lengths.most / n.clamp(lengths.fewest, lengths.most)).log()
        oddest = row_maxima(each) - self.tail * n.log()
        own = oddest.maximum(row_means(each)) - self.tail * evening
        own = (self.shift + self.scale * own).to(whole)
        both = torch.where(counts > int(self.mostly_single), evened.maximum(own), evened)
        return torch.where(usual, both, own)


def _scores(distance: MahalanobisPlusPlus, features: Tensor) -> Tensor:
    return distance.score(Signals(features))


def _distinct_sentences(data: Reference, counts: Tensor) -> tuple[Tensor, Tensor]:
    """A sample of their features, and each one's row. A system prompt is in it once."""
    digests = data.map(lambda signals: signals.ragged(SENTENCE_FACTS).values[:, 2]).cpu()
    order = torch.randperm(len(digests), generator=torch.Generator().manual_seed(0))
    digests = digests.where(digests > 0, -order)
    chosen = torch.zeros(len(digests), dtype=torch.bool)
    chosen[order[first_occurrences(digests[order])][:_MOST_SENTENCES]] = True
    features, start = [], 0
    for signals, _ in data.chunks():
        values = signals.ragged(SENTENCES).values
        own = chosen[start : (start := start + len(values))]
        own &= values.sum(1).isfinite().cpu()
        features.append(values[own.to(values.device)])
    return torch.cat(features), torch.repeat_interleave(counts)[chosen]


def _habits(data: Reference) -> tuple[int, int, int | None]:
    """They may change only few normal sentences, since the calibration rows are cut already."""
    sizes, marks = data.map(lambda signals: signals.ragged(SENTENCE_FACTS).values[:, 3:]).cpu().T
    longest = int(sizes.kthvalue(math.ceil(0.995 * len(sizes))).values) + 2
    part, marked = max(_SHORTEST_PART, int(sizes.median())), float((marks >= 0).float().mean())
    if not part <= longest < 0.75 * LONGEST:
        longest = part = LONGEST
    if marked > 1 - _EXCEPTIONS:
        return longest, part, int(marks.mode().values)
    return longest, part, -1 if marked < _EXCEPTIONS else None


def _upper_half(scores: Tensor) -> tuple[float, float]:
    """The mean of the top quarter, and how far that lies above the median."""
    top = float(scores.topk(max(2, len(scores) // 4)).values.mean())
    return top, top - float(scores.median())


def _tail(scores: Tensor) -> float:
    """The mean excess of the top fifth or twentieth, with a standard error added."""
    sizes = (max(_FEWEST_TEXTS, len(scores) // parts) for parts in (5, 20))
    tops = (scores.topk(size + 1).values for size in sizes)
    return max(float((x[:-1] - x[-1]).mean()) * (1 + 1 / math.sqrt(len(x))) for x in tops)
