import pytest
import torch

from shiftguard.detectors import Fold

from helpers import blobs, oracle, reference, signals

ORACLE = oracle("fold")


def fit_and_score(detector):
    data = reference(*(ORACLE[x] for x in ("val_features", "val_labels", "weight", "bias")))
    return detector.fit(data)(signals(data, ORACLE["test_features"])).exp()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("fold_plain", {"divisor": "none"}),
        ("fold_by_weight", {}),
        ("fold_by_feature", {"divisor": "feature"}),
        ("fold_r", {"variant": "react"}),
        ("fold_a", {"variant": "ash", "percentile": 65}),
    ],
)
def test_scores_match_the_oracle(name, options):
    scores = [fit_and_score(Fold(alpha=alpha, **options)) for alpha in ORACLE["alphas"].tolist()]
    torch.testing.assert_close(torch.stack(scores), ORACLE[name], rtol=1e-9, atol=1e-12)


def test_autofold_matches_the_oracle():
    detector = Fold()
    torch.testing.assert_close(fit_and_score(detector), ORACLE["auto_score"], rtol=1e-9, atol=1e-12)
    torch.testing.assert_close(detector.search, ORACLE["auto_curve"], rtol=1e-9, atol=1e-12)
    assert detector.chosen_alpha == pytest.approx(ORACLE["auto_alpha"].item())


@pytest.mark.parametrize("gap", [0, 20, 200])
def test_a_saturated_softmax_keeps_its_precision(gap):
    features, labels, head = blobs(50)
    logits = torch.randn(20, 5) + gap * torch.eye(5)[labels[:20]]
    detector = Fold(alpha=0.5).fit(reference(features, labels, head.weight, head.bias))
    p, weight = logits.double().softmax(1), head.weight.double()
    pairwise = 0.5 * ((p @ (weight[:, None] - weight).square().sum(2)) * p).sum(1)
    torch.testing.assert_close(
        detector.log_trace(logits)[0].double(), pairwise.log(), rtol=0, atol=1e-4
    )


def test_the_trace_is_that_of_autograds_hessian():
    features, labels, head = blobs(50, dtype=torch.float64)
    data = reference(features, labels, head.weight, head.bias)
    score = Fold(alpha=0.4, divisor="none").fit(data)(signals(data, features[:1]))
    scaled = features[0] / features[0].norm() ** 0.4
    hessian = torch.autograd.functional.hessian(lambda h: head(h).logsumexp(0), scaled)
    torch.testing.assert_close(score[0].exp(), hessian.trace())
