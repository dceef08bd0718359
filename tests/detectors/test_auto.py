import pytest
import torch
from torch import nn

import shiftguard as sg
from shiftguard.core.stats.ranks import auroc
from shiftguard.models.by_sentence import Sentences

from helpers import FOREIGN, blobs, text_model, texts, tokenizer


def shares(guard):
    names = [member.name for member in guard.detector.members]
    return dict(zip(names, guard.detector.weights.tolist(), strict=True))


def distance_share(guard):
    return sum(shares(guard).get(name, 0) for name in ("mahalanobis++", "knn", "gradpca"))


def test_with_a_row_or_two_a_class_the_head_leads():
    features, labels, head = blobs(400, classes=300, width=64)
    guard = sg.Guard(head).fit((features, labels))
    assert distance_share(guard) < 0.25 and "fold" in shares(guard)
    assert "too few" in guard.detector.reasons[1]


def test_with_most_classes_absent_the_distances_lead():
    features, labels, head = blobs(3000, classes=30, width=32)
    guard = sg.Guard(head).fit((features[labels < 5], labels[labels < 5]))
    assert distance_share(guard) > 0.8
    assert guard(features[labels >= 5]).unknown.float().mean() > 0.9


def test_a_member_that_misses_left_out_classes_is_dropped():
    features, labels, head = blobs(2000, classes=8, width=32)
    # An offset that all logits share leaves the answers alone, and drowns the energy.
    noisy = nn.Linear(33, 8).requires_grad_(False)
    noisy.weight.copy_(torch.cat([head.weight, torch.full((8, 1), 1e4)], 1))
    noisy.bias.copy_(head.bias)
    guard = sg.Guard(noisy).fit((torch.cat([features, torch.rand(2000, 1)], 1), labels))
    assert "energy" not in shares(guard) and "Dropped energy" in guard.detector.reasons[-1]


def test_outliers_move_the_weights_to_what_finds_them():
    (features, labels, head), (test, _, _) = blobs(1000), blobs(1000, seed=1)
    plain = sg.Guard(head).fit((features, labels))
    tuned = sg.Guard(head).fit((features, labels), outliers=0.6 * test[:200])
    before, after = (
        auroc(x(test[200:600]).score, x(0.6 * test[600:]).score) for x in (plain, tuned)
    )
    assert after > before + 0.03 and "200 outliers" in tuned.detector.reasons[-1]


@pytest.mark.parametrize("with_outliers", [False, True])
def test_the_promise_survives_the_choice(with_outliers):
    (test, _, head), kept = blobs(3000, seed=1000), 0
    for seed in range(20):
        outliers = 3 * torch.rand(20, 12) if with_outliers else None
        guard = sg.Guard(head, batch_size=3000).fit(blobs(300, seed=seed)[:2], outliers=outliers)
        kept += guard(test).unknown.float().mean() <= 0.05
    assert kept >= 16


def test_under_a_head_of_two_classes_the_features_decide():
    features, labels, head = blobs(400, classes=2)
    assert set(shares(sg.Guard(head).fit((features, labels)))) == {"mahalanobis", "mahalanobis++"}


def test_texts_without_labels_are_judged_and_explained_by_their_tokens(tmp_path):
    model, normal = text_model("encoder"), texts(300)[0]
    sg.Guard(model, preprocess=tokenizer(), false_alarms=0.6).fit(normal).save(tmp_path)
    guard = sg.load(tmp_path, model)
    verdict = guard([" ".join(FOREIGN)])
    assert "ap-ood" in shares(guard) and verdict.explanation[0][0]["text"] in FOREIGN


@pytest.mark.parametrize("data", [texts(300), iter(texts(300)[0])], ids=["labelled", "unsized"])
def test_other_texts_keep_no_token_states(data):
    guard = sg.Guard(text_model("encoder"), preprocess=tokenizer()).fit(data)
    assert "knn" in shares(guard) and [*map(type, guard.detector.needs(guard.model))] == [Sentences]
