"""Judging a text sentence by sentence too, since a mean over all of it hides one that is odd.

With s_i the distance of each of its n sentences from the normal ones, a text gets

    max(max_i s_i − τ·log n,  mean_i s_i)

The normal s_i have a tail that falls as exp(−s/τ) or faster. So the largest of n passes a level
plus τ·log n no more often than one sentence passes that level, whatever n is.
"""

import math
import warnings
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from shiftguard.calibration.groups import first_occurrences
from shiftguard.core import Ragged, Reference, Signals
from shiftguard.core.stats.sampling import permutation
from shiftguard.core.stats.segments import row_maxima, row_means
from shiftguard.detectors.auto.lengths import LengthScale, usual_range
from shiftguard.detectors.mahalanobis import MahalanobisPlusPlus
from shiftguard.modalities.text.sentences import LONGEST
from shiftguard.models.by_sentence import SENTENCE_FACTS, SENTENCES, sentence_sizes, text_sizes
from shiftguard.parts import Part

_MOST_SENTENCES, _FEWEST_SENTENCES, _FEWEST_TEXTS = 20_000, 40, 8
_FOLDS = 4
_MOST_CLUSTERS, _SENTENCES_FOR_A_CLUSTER = 100, 25
_EXCEPTIONS = 0.05  # the share of sentences that may break a habit
_EVENING = 0.3  # of τ
_SHORTEST_PART = 8  # tokens
_MARGIN = 0.4  # in τ: the sentences get e^−margin of the false alarms, and less with few rows
_ENCODER_MARGIN = 0.2  # a sentence encoder's distances deserve more of them
_SLACK = 1.25  # the factor on the usual numbers of tokens, within which the whole text counts
_SHRINKAGE = 0.9  # in a sentence encoder's directions of least variance, small talk is far out
_RUN_ON = 0.5  # in τ: the allowance for a part, which begins and ends anywhere
_POWER = 0.6  # for `LengthScale`; a mean of independent tokens would have 1


class BySentence(Part, tag="by-sentence"):
    """Its scores are on the scale of the whole text's."""

    distance: MahalanobisPlusPlus
    sizes: LengthScale  # of a sentence's score, by its tokens
    tail: float  # τ
    scale: float
    shift: float
    counts: tuple[int, int]  # of sentences, in the usual texts
    lengths: LengthScale  # of the whole text's score: by its tokens, or else its sentences
    mostly_single: bool  # then the whole text's score is made for one sentence, and suffices
    habits: tuple[int, int, int | None]  # the fields of `Habits`

    @classmethod
    def of(cls, data: Reference, known: Reference, scores: Tensor) -> Self | None:
        """`scores` are the whole texts', of the rows `known` among `data`. None for too few."""
        if SENTENCES not in data.first.extras or len(known) < _FEWEST_TEXTS:
            return None
        counts = data.map(lambda signals: signals.ragged(SENTENCES).lengths).cpu()
        aside, single = torch.isin(data.rows, known.rows), bool(counts.median() == 1)
        features, chosen = _distinct_sentences(data)
        text, sizes = (
            torch.repeat_interleave(counts)[chosen],
            data.map(sentence_sizes).cpu()[chosen],
        )
        # The rows that were set aside are one fold, so both kinds of score have seen as much.
        fold = torch.where(aside, 0, 1 + data.shuffled(1) % (_FOLDS - 1))[text]
        if len(text) < _FEWEST_SENTENCES or len(fold.unique()) < _FOLDS:
            return None
        # Shrinking lengthens the tail, so it is for where the threshold is set on these scores too.
        encoded = bool((features.norm(dim=1) - 1).abs().max() < 1e-2)  # by a sentence encoder
        leading = encoded and not single
        shrinkage, unseen = _SHRINKAGE if leading else None, torch.zeros(len(text))
        for part in (fold == x for x in range(_FOLDS)):
            unseen[part] = _scores(_distance(features[~part], shrinkage), features[part]).to(unseen)
        by_size = LengthScale.of(sizes, sizes, unseen, 0)
        unseen = by_size(unseen, sizes)

        length = counts if single else data.map(text_sizes).cpu()
        lengths = LengthScale.of(length, length[aside], scores.cpu(), 0 if single else _POWER)
        usual = lengths.covers(length)
        whole = lengths(scores.cpu(), length[aside])[usual[aside]]
        own = unseen[(usual & aside)[text]]
        if min(len(own), len(whole)) < _FEWEST_TEXTS:
            return None
        (level, spread), (own_level, own_spread) = _upper_half(whole), _upper_half(own)
        if not (spread > 0 and own_spread > 0):
            return None
        tail, scale = _tail(unseen), spread / own_spread
        margin = (_ENCODER_MARGIN if encoded else _MARGIN) + 3 / math.sqrt(len(whole))
        shift = level - scale * (own_level + (0 if leading else margin) * tail)
        distance, usual_counts = _distance(features, shrinkage), usual_range(counts)
        return cls(
            distance, by_size, tail, scale, shift, usual_counts, lengths, single, _habits(data)
        )

    def each(self, signals: Signals) -> Ragged:
        sentences = signals.ragged(SENTENCES)
        scores = self.sizes(_scores(self.distance, sentences.values), sentence_sizes(signals))
        if self.habits[0] < LONGEST:  # so the normal sentences were not cut
            scores = scores - _RUN_ON * self.tail * signals.ragged(SENTENCE_FACTS).values[:, 5]
        return Ragged(scores, sentences.lengths)

    def forward(self, whole: Tensor, signals: Signals) -> Tensor:
        """The whole text's score counts only at lengths for which it is known what is usual."""
        counts = signals.ragged(SENTENCES).lengths
        length, slack = (counts, 1) if self.mostly_single else (text_sizes(signals), _SLACK)
        evened: Tensor = self.lengths(whole, length)
        if not torch.compiler.is_compiling() and self.mostly_single and int(counts.max()) == 1:
            return evened
        each = self.each(signals)
        n = counts.to(each.values)
        own = (row_maxima(each) - self.tail * n.log()).maximum(row_means(each))
        # τ errs on the high side, which would leave the shortest usual texts most of the alarms.
        own = own - self.tail * _EVENING * (self.counts[1] / n.clamp(*self.counts)).log()
        own = (self.shift + self.scale * own).to(whole)
        both = torch.where(counts > int(self.mostly_single), evened.maximum(own), evened)
        return torch.where(self.lengths.covers(length, slack), both, own)


def _distance(features: Tensor, shrinkage: float | None) -> MahalanobisPlusPlus:
    """To the nearest of some clusters, since the sentences of one application have many topics."""
    from sklearn.cluster import KMeans

    count = max(1, min(_MOST_CLUSTERS, len(features) // _SENTENCES_FOR_A_CLUSTER))
    means = KMeans(count, init="random", n_init=1, max_iter=10, random_state=0)
    with warnings.catch_warnings(action="ignore"):  # of fewer distinct points than clusters
        labels = torch.tensor(means.fit_predict(F.normalize(features).cpu().numpy())).long()
    return MahalanobisPlusPlus(shrinkage=shrinkage).fit(Reference.of(Signals(features), labels))


def _scores(distance: MahalanobisPlusPlus, features: Tensor) -> Tensor:
    return distance.score(Signals(features))


def _distinct_sentences(data: Reference) -> tuple[Tensor, Tensor]:
    """A sample of their features, and which they are. A system prompt is in it once."""
    digests = data.map(lambda signals: signals.ragged(SENTENCE_FACTS).values[:, 2]).cpu()
    order = permutation(len(digests))
    digests = digests.where(digests > 0, -order)
    chosen = torch.zeros(len(digests), dtype=torch.bool)
    chosen[order[first_occurrences(digests[order])][:_MOST_SENTENCES]] = True
    features, start = [], 0
    for signals, _ in data.chunks():
        values = signals.ragged(SENTENCES).values
        own = chosen[start : (start := start + len(values))]
        own &= values.sum(1).isfinite().cpu()
        features.append(values[own.to(values.device)])
    return torch.cat(features), chosen


def _habits(data: Reference) -> tuple[int, int, int | None]:
    """They may change only few normal sentences, since the calibration rows are cut already."""
    sizes, marks = data.map(lambda signals: signals.ragged(SENTENCE_FACTS).values[:, 3:5]).cpu().T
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
