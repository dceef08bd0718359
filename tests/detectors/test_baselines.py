"""Against pytorch-ood where it has the method, and otherwise against a loop over rows."""

import pytest
import torch
from pytorch_ood import detector as peer
from torch import nn
from torch.nn import functional as F

import shiftguard as sg
from shiftguard import detectors as ours
from shiftguard.core.head import Head, Separation
from shiftguard.core.inputs import Inputs
from shiftguard.detectors import Reference
from shiftguard.models import load_model

from helpers import blobs, image_model, images, reference, signals

FEATURES, LABELS, HEAD = blobs(600, width=20)
FEATURES += 0.01 * torch.rand_like(FEATURES)  # no ties at a percentile
TEST = torch.cat([blobs(20, width=20, seed=1)[0], 3 * torch.rand(20, 20)]) + 0.01 * torch.rand(
    40, 20
)
DATA = reference(FEATURES, LABELS, HEAD.weight, HEAD.bias)
AS_IS, ROWS = nn.Identity(), len(FEATURES)


def score(detector, data=DATA):
    return detector.fit(data)(signals(data, TEST))


def fitted_peer(detector, prepare=AS_IS):
    return detector.fit_features(prepare(FEATURES), LABELS).predict_features(prepare(TEST))


def on_maps(kind, **options):
    detector = kind(AS_IS, lambda maps: HEAD(maps.flatten(1)), **options)
    detector.fit_feature_maps(FEATURES[:, :, None, None], LABELS)
    return detector.predict_feature_maps(TEST[:, :, None, None].clone())


@pytest.mark.parametrize(
    ("detector", "expected"),
    [
        (ours.MSP(), lambda: (1 + peer.MaxSoftmax(HEAD)(TEST)).logit()),
        (ours.MaxLogit(), lambda: peer.MaxLogit(HEAD)(TEST)),
        (ours.Energy(2), lambda: peer.EnergyBased(HEAD, t=2)(TEST)),
        (ours.ReAct(), lambda: on_maps(peer.ReAct)),
        (ours.ASH("p"), lambda: on_maps(peer.ASH, variant="ash-p")),
        (ours.ASH("b"), lambda: on_maps(peer.ASH, variant="ash-b")),
        (ours.ASH("s"), lambda: on_maps(peer.ASH, variant="ash-s")),
        (ours.Scale(65), lambda: on_maps(peer.SCALE)),
        (ours.DICE(), lambda: fitted_peer(peer.DICE(AS_IS, HEAD.weight, HEAD.bias, 0.9))),
        (ours.Mahalanobis(shrinkage=0), lambda: 2 * ROWS * fitted_peer(peer.Mahalanobis(AS_IS))),
        (
            ours.MahalanobisPlusPlus(shrinkage=0),
            lambda: 2 * ROWS * fitted_peer(peer.Mahalanobis(AS_IS), F.normalize),
        ),
        (ours.RelativeMahalanobis(shrinkage=0), lambda: ROWS * fitted_peer(peer.RMD(AS_IS))),
        (ours.KNN(k=7), lambda: fitted_peer(peer.KNN(AS_IS, k=7))),
        (ours.ViM(8), lambda: fitted_peer(peer.ViM(AS_IS, 8, HEAD.weight, HEAD.bias))),
        (ours.NNGuide(k=10), lambda: fitted_peer(peer.NNGuide(AS_IS, HEAD))),
        (ours.FDBD(), lambda: fitted_peer(peer.fDBD(AS_IS, HEAD))),
        (ours.NCI(0.01), lambda: fitted_peer(peer.NCI(AS_IS, HEAD, 0.01))),
    ],
    ids=lambda value: str(value) if isinstance(value, ours.Detector) else "",
)
def test_scores_match_pytorch_ood(detector, expected):
    tolerance = 0.05 if detector.name == "msp" else 2e-3  # the peer's probabilities saturate
    torch.testing.assert_close(score(detector), expected().float(), rtol=tolerance, atol=tolerance)


def test_gen_matches_its_formula_without_a_clamp():
    p = HEAD(TEST).double().softmax(1).topk(3).values
    torch.testing.assert_close(score(ours.GEN(top=3)), (p * (1 - p)).pow(0.1).sum(1).float())


def test_the_neighbour_bank_is_bounded():
    assert len(ours.KNN(bank_size=100).fit(DATA).bank) == 100


def test_separations_need_no_table_for_very_many_classes():
    weight, chosen = torch.randn(5000, 4), torch.tensor([0, 4999])
    separation = Separation.of(Head(weight, torch.zeros(5000)))
    assert separation.table is None
    expected = (weight[chosen, None] - weight).square().sum(2)
    torch.testing.assert_close(separation(chosen), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("scale", [1e-4, 1e4])
@pytest.mark.parametrize("name", ["auto", "mahalanobis", "relative-mahalanobis", "knn", "fdbd"])
def test_the_scale_of_the_features_does_not_matter(name, scale):
    scaled = reference(FEATURES * scale, LABELS, HEAD.weight / scale, HEAD.bias)
    detector = ours.registry.create(name)
    scores = detector.fresh().fit(scaled)(signals(scaled, TEST * scale))
    assert torch.stack([scores, score(detector)]).corrcoef()[0, 1] > 0.99


@pytest.mark.parametrize("name", ["ash", "scale", "dice", "adascale"])
def test_signed_features_are_refused(name):
    with pytest.raises(sg.UnsoundError, match="non-negative"):
        sg.Guard(image_model("vit"), detector=name).fit(images(100))


def through_model(detector, model, normal, test):
    tapped = load_model(model)
    with torch.no_grad():
        fitting, testing = (tapped(Inputs((x,)), detector.needs(tapped)) for x in (normal, test))
    return detector.fit(Reference.of(fitting, head=tapped.head))(testing)


def test_odin_matches_pytorch_ood():
    model, x = image_model().double(), images(12)[0].double()
    expected = peer.ODIN(model, eps=0.01, temperature=10)(x)
    scores = through_model(ours.ODIN(10, 0.01), model, x, x)
    torch.testing.assert_close(scores.sigmoid() - 1, expected.detach())


@pytest.mark.parametrize("variant", ["a", "l"])
def test_adascale_matches_a_loop(variant):
    model, normal, test = image_model().double(), images(30)[0].double(), images(6, 1)[0].double()
    body, head = model[:-1], model[-1]

    def instability(row):
        row = row[None].requires_grad_()
        slope = torch.autograd.grad(model(row).max(), row)[0].flatten()
        least = slope.abs().argsort()[: len(slope) // 20]
        nudged = row.detach().flatten().clone()
        nudged[least] += 0.5 * slope[least].sign()
        before, after = body(row)[0], body(nudged.view_as(row))[0]
        top = before.argmax()  # 1% and 5% of 24 features are both one feature
        return 10 * (after - before)[top].abs() + after[top].relu()

    usual, expected = torch.stack([instability(row) for row in normal]), []
    for row in test:
        percentile = 75 + 10 * (1 - float((usual <= instability(row)).double().mean()))
        h = body(row[None])[0]
        ratio = h.sum() / h.topk(24 - round(24 * percentile / 100)).values.sum()
        logits = head(h * ratio.exp()) if variant == "a" else head(h) * ratio**2
        expected.append(-logits.logsumexp(0).detach())
    scores = through_model(ours.AdaScale(variant), model, normal, test)
    torch.testing.assert_close(scores, torch.stack(expected))


@pytest.mark.parametrize("variant", ["a", "z"])
def test_gaia_matches_a_loop(variant):
    model, x = image_model().double(), images(6)[0].double()
    expected = []
    for row in x:
        first = model[:2](row[None])
        second = model[3:5](first.relu())
        features = model[6:-1](second.relu())
        logits = model[-1](features)
        if variant == "z":
            slopes = torch.autograd.grad(logits.max(), [first, second])
            expected.append(
                torch.cat([(s[0] != 0).double().mean((1, 2)) for s in slopes]).square().mean()
            )
        else:
            inner = torch.autograd.grad(features.sum(), second, retain_graph=True)[0].mean((2, 3))
            outer = torch.autograd.grad(logits.log_softmax(1).sum(), features)[0]
            expected.append(inner.square().mean() / outer.abs().mean())
    torch.testing.assert_close(
        through_model(ours.GAIA(variant), model, x, x), torch.stack(expected)
    )
