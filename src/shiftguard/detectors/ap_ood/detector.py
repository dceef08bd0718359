"""AP-OOD."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, Literal, Self

import pydantic
import torch
from torch import Tensor

from shiftguard.core import Ragged, Reference, Signals
from shiftguard.detectors._shared.tokens import TokenDetector
from shiftguard.detectors.ap_ood.fitting import Fitting
from shiftguard.detectors.ap_ood.heads import AttentionHeads
from shiftguard.detectors.ap_ood.training import Recipe
from shiftguard.detectors.ap_ood.views import TINY, Views
from shiftguard.detectors.ap_ood.whitening import OddestSpan, TokenWhitening
from shiftguard.errors import UnsoundError
from shiftguard.models import Need, TappedModel
from shiftguard.models.patches import places_of
from shiftguard.parts import Count, Positive, fitted

Whole = Annotated[int, pydantic.Field(ge=0)]
SpanSize = Annotated[int, pydantic.Field(ge=0, le=64)]

_LONG, _PIECE = 16384, 4096  # tokens: a longer row is fitted on its start, and scored in pieces


class APOOD(TokenDetector):
    """AP-OOD: the distance of a row's attention-pooled tokens from those of the corpus.

    Hofmann et al., "AP-OOD: Attention Pooling for Out-of-Distribution Detection", arXiv 2602.06031.
    Head j has T queries q_jt, and one softmax spans its queries and the token states x_s. μ_j is
    f_j of the whole in-distribution corpus taken as one row.

        a = β⟨q_jt, x_s⟩        f_j = Σ_ts softmax(a)·a
        d = mean_j (f_j − μ_j)²        R = mean_j log ‖Q_j‖²

    Training minimises mean d − R or, with outliers, mean d over in-distribution rows plus
    λ·mean −log(1 − exp(−d)) over the outliers.

    The recipe "paper" trains random queries on the raw states, and s = d − R, or d with outliers.
    It was made for 100,000 texts. The recipe "whitened" suits far fewer. It whitens the tokens and
    joins up to three views: heads along the Mahalanobis directions; with outliers, heads trained on
    the paper's semi-supervised loss; and the oddest span of a few tokens. With z the log of a view,
    less its median and over its interquartile range on rows kept aside:

        s = LSE(z_heads, asinh 8(z_span − 1), t)

    t is the log of the trained view, scaled so that with n outliers it flags n / (n + 256) as many
    normal rows as the other two. So outliers of one kind do not hide unknown rows of another.
    Outliers that cannot be told from normal rows count as one.

    On images it reads the tokens of the whole image, whatever the preprocessing crops, and gives a
    heatmap.

    An option left at None takes the recipe's value. Those below are "whitened"'s, and `paper` gives
    the others. With outliers, the options apply to the trained heads.

    Args:
        recipe: "whitened", the default, or "paper".
        span: The tokens in a span; 0 leaves that view out. By default 4, but 0 on the output side
            and for a sentence encoder.
        heads: By default the tokens' width over T, and half that with outliers.
        beta: β. By default 0.1, and 0.5 with outliers.
        queries: T. By default 1.
        steps: Of training. By default 0, and with outliers half their number, from 50 to 1,000.
        batch_size: Of training. By default 32.
        learning_rate: Of training. By default 0.003.
        outlier_weight: λ, the weight of the outliers' loss. By default 1.
        side: The tokens of the "input", the default, or of a generator's "output".
        layer: A block's index or a module's path. The default, None, is the last layer, but a
            middle one for the input of a decoder-only model.
        max_tokens: The most tokens generated, on the output side. Default 64.

    Raises:
        UnsoundError: The model has no token states on that side, they are not finite, or there are
            fewer than 4 rows.
        ShiftguardError: With "whitened", `heads` times `queries` exceeds twice the width.

    Examples:
        ```py
        detector = sg.detectors.APOOD(span=8)
        guard = sg.Guard("distilbert/distilbert-base-uncased", detector=detector)
        verdict = guard.fit("held_out.txt")(["A text to judge."])
        ```
    """

    name = "ap-ood"
    recipe: Literal["whitened", "paper"] = "whitened"
    span: SpanSize | None = None
    heads: Count | None = None
    beta: Positive | None = None
    queries: Count | None = None
    steps: Whole | None = None
    batch_size: Count | None = None
    learning_rate: Positive | None = None
    outlier_weight: Positive | None = None

    whitening: TokenWhitening | None = fitted()
    views: list[AttentionHeads | OddestSpan] = fitted()
    slopes: Tensor = fitted()  # [views]
    offsets: Tensor = fitted()  # [views]
    sees_patches: bool = fitted(False)

    @classmethod
    def paper(cls, **options: Any) -> Self:
        """The published recipe, with the paper's values for summarisation.

        They are 1,000 steps on batches of 512 at a rate of 0.01. The input side has T = 4 and β =
        0.25, or with outliers β = 1 and λ = 1. The output side has T = 16 and β = 0.5, or with
        outliers β = 2 and λ = 10. There are as many heads as the width over T, and no span.

        For translation the paper used β = 2 (with outliers 1) on the input side, and β = 2 with
        T = 64 (with outliers 4) on the output side.

        Args:
            **options: Any other option of the class.

        Returns:
            An unfitted detector.
        """
        return cls(recipe="paper", **options)

    def needs(self, model: TappedModel) -> tuple[Need, ...]:
        return (
            self.source.need(model, self.name, whole_image=self.sees_patches or not self.views),
        )

    def reads_outliers(self, data: Reference) -> bool:
        return True

    def fit(self, data: Reference) -> Self:
        if len(data) < 4:
            raise UnsoundError(f"ap-ood needs 4 rows to fit on, and has {len(data)}. Add data.")
        given = {name: x for name in Recipe._fields if (x := getattr(self, name)) is not None}
        token = next(self.source.groups(data.first)).values[0]
        fitting = Fitting(self.source, self._starts, token, given, self.heads, self.span)
        found = fitting.published(data) if self.recipe == "paper" else fitting.whitened(data)
        self.whitening, self.views, self.slopes, self.offsets = found
        self.sees_patches = places_of(self.source.key) in data.first.extras
        return self

    def _starts(self, data: Reference) -> Iterator[Ragged]:
        """Each row's first tokens, since a whole book would fill the memory and the statistics."""
        for tokens in self.source.corpus(data):
            if _is_long(tokens):
                rows = [row[:_LONG] for row in tokens.values.split(tokens.lengths.tolist())]
                tokens = Ragged(torch.cat(rows), tokens.lengths.clamp_max(_LONG))
            yield tokens

    @property
    def _views(self) -> Views:
        return Views(self.whitening, self.views, self.slopes, self.offsets)

    def forward(self, signals: Signals) -> Tensor:
        distances = [
            self._of_long_rows(x)[0] if _is_long(x) else self._views.distances(self._views.white(x))
            for x in self.source.groups(signals)
        ]
        return self._views.evidence(torch.cat(distances)).logsumexp(1)

    @property
    def explains(self) -> bool:
        return self.side == "input"

    def explain(self, signals: Signals) -> Ragged:
        """Each view's share of the score, dealt out to the tokens. A row's add up to 1."""
        parts = []
        for tokens in self.source.groups(signals):
            if _is_long(tokens):
                distances, by_view = self._of_long_rows(tokens)
            else:
                white = self._views.white(tokens)
                distances = self._views.distances(white)
                by_view = torch.stack([view.contributions(white) for view in self.views], 1)
            shares = self._views.evidence(distances).softmax(1) / distances.clamp_min(TINY)
            parts.append((by_view * shares[tokens.row]).sum(1))
        return Ragged(torch.cat(parts), signals.ragged(self.source.key).lengths)

    @property
    def has_heatmap(self) -> bool:
        return self.sees_patches

    def heatmap(self, signals: Signals) -> Tensor:
        """Each patch's Mahalanobis distance or, with the recipe "paper", its share of d."""
        groups = map(self._views.white, self.source.groups(signals))
        if self.whitening:
            by_token = torch.cat([x.values.square().mean(1).sqrt() for x in groups])
        else:
            by_token = torch.cat([self.views[0].contributions(x) for x in groups])
        places = signals.dense(places_of(self.source.key))
        return by_token.view(places.shape[0], -1).gather(1, places.flatten(1)).view_as(places)

    def _of_long_rows(self, tokens: Ragged) -> tuple[Tensor, Tensor]:
        """[rows, views] distances and [tokens, views] contributions, a few tokens at a time."""
        distances, contributions = [], []
        for row in tokens.values.split(tokens.lengths.tolist()):
            results = [view.over_pieces(partial(self._pieces, row)) for view in self.views]
            distances.append(torch.stack([distance for distance, _ in results], 1))
            contributions.append(torch.stack([by_token for _, by_token in results], 1))
        return torch.cat(distances), torch.cat(contributions)

    def _pieces(self, row: Tensor) -> Iterator[Ragged]:
        mean = row.mean(0)
        for piece in row.split(_PIECE):
            white = self.whitening.of_piece(piece, mean) if self.whitening else piece
            yield Ragged.from_padded(white[None])


def _is_long(tokens: Ragged) -> bool:
    if torch.compiler.is_compiling() or len(tokens.values) <= _LONG:
        return False
    return int(tokens.lengths.max()) > _LONG
