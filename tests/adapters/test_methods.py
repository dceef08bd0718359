"""The methods that have no oracle, each against its formula written out on a plain model."""

import copy
import math

import numpy as np
import pytest
import torch
import transformers
from timm.layers import BatchNormAct2d
from torch import nn
from torch.nn import functional as F
from torchvision.models import VisionTransformer

import shiftguard as sg
from shiftguard import adapters
from shiftguard.adapters._shared.views import Views, shuffle_tiles
from shiftguard.adapters.foa import evolution
from shiftguard.adapters.surgeon import Pruning

from helpers import blobs, image_model, images

X = 0.8 * images(24, seed=1)[0].double() + 0.3


def entropy(logits):
    return torch.distributions.Categorical(logits=logits).entropy()


def first_draws():
    return np.random.default_rng([0, 0])


def assert_first_step(adapter, network, loss, rate):
    """One batch moves each trained parameter by −rate times the gradient of `loss`."""
    model = sg.adapt(network, adapter)
    answer = model(X)
    loss.backward()
    for name, value in model.adapter.named_weights().items():
        source = network.get_parameter(name)
        torch.testing.assert_close(value - source, -rate * source.grad, rtol=1e-6, atol=1e-12)
    assert any(network.get_parameter(name).grad.any() for name in model.adapter.named_weights())
    return answer


@pytest.fixture
def vit():
    return image_model("vit").double()


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, BatchNormAct2d])
@pytest.mark.parametrize(("rows", "prior", "share"), [(24, 0, 0), (24, 0.9, 0.9), (4, 0, 0.75)])
def test_norm_stats(norm, rows, prior, share):
    network = nn.Sequential(norm(3), nn.Flatten(), nn.Linear(768, 4)).double().eval()
    x, mixed = X[:rows], copy.deepcopy(network)
    mixed[0].running_mean = (1 - share) * x.mean((0, 2, 3))
    mixed[0].running_var = share + (1 - share) * x.var((0, 2, 3), correction=0)
    torch.testing.assert_close(sg.adapt(network, adapters.NormStats(prior=prior))(x), mixed(x))


def test_norm_stats_sees_a_large_batch_whole():
    network = nn.Sequential(nn.BatchNorm2d(3), nn.AdaptiveAvgPool2d(1), nn.Conv2d(3, 4, 1))
    x = torch.randn(12, 3, 224, 224) + torch.arange(12)[:, None, None, None]
    guard = sg.Guard(network, detector=None, adapter="norm-stats")
    torch.testing.assert_close(guard(x).logits, sg.adapt(network, "norm-stats")(x).flatten(1))


def test_ncttas_paper_form(vit):
    logits, features = vit(X), vit.forward_features(X)[:, 0]
    unit, directions = F.normalize(features), F.normalize(vit.head.weight.detach())
    distances, h = torch.cdist(unit, directions), entropy(logits)
    q, top = (0.5 * (-distances).softmax(1) + 0.5 * logits.softmax(1)).topk(3)
    shares = (unit @ directions.T).softmax(1).gather(1, top)
    alignment = -(q / q.sum(1, keepdim=True) * shares).sum(1).log()
    limit = 0.4 * math.log(4)
    weight = (limit - h).exp() + 5 / (1 + distances[range(24), logits.argmax(1)])
    loss = (weight.detach() * (h + alignment))[h < limit].mean()
    assert_first_step(adapters.Nctta.paper(lr=0.01), vit, loss, 0.019)


def test_deyo(vit):
    logits = vit(X)
    logits, x = (values[entropy(logits) < 0.5 * math.log(4)] for values in (logits, X))
    p, shuffled = logits.softmax(1), vit(shuffle_tiles(x, 4, first_draws())).softmax(1)
    plpd = (p - shuffled)[range(len(x)), p.argmax(1)]
    weight = (0.4 * math.log(4) - entropy(logits)).exp() + plpd.exp()
    loss = (weight.detach() * entropy(logits))[plpd > 0.02].mean()
    assert 0 < (plpd > 0.02).sum() < len(x)
    assert_first_step(adapters.Deyo(lr=0.01, min_plpd=0.02), vit, loss, 0.01)


def test_roid(vit):
    def spread(values):
        return (values - values.min()) / (values.max() - values.min())

    logits = vit(X)
    p = logits.softmax(1)
    diversity = spread(1 - F.cosine_similarity(p, torch.ones_like(p)))
    rows = diversity >= diversity.mean()
    weight = (3 * diversity * spread(-entropy(logits))).exp().detach()[rows]
    view, clipped = vit(Views(None).jittered(X[rows], first_draws(), True)), p[rows].clamp_max(0.99)
    ratio = -(clipped * (clipped / (1 - clipped) + 1e-5).log()).sum(1)
    both = F.cross_entropy(view, p[rows], reduction="none") + F.cross_entropy(
        logits[rows], view.softmax(1), reduction="none"
    )
    loss = (weight * (ratio + both / 2)).sum() / 24
    answer = assert_first_step(adapters.Roid(lr=0.01), vit, loss, 0.019 * 0.99)
    smoothing = 0.25 / p.mean(0).max()
    torch.testing.assert_close(answer, 4 * logits * (p.mean(0) + smoothing) / (1 + 4 * smoothing))


def test_roid_survives_identical_rows(vit):
    model = sg.adapt(vit, "roid")
    assert all(model(X[[0, 0, 0]]).isfinite().all() for _ in range(2))


def test_shot(vit):
    logits = vit(X)
    mean, sure = logits.softmax(1).mean(0), logits[logits.softmax(1).amax(1) > 0.9]
    loss = entropy(logits).mean() + (mean * (mean + 1e-5).log()).sum()
    loss += 0.3 * F.cross_entropy(sure, sure.argmax(1))
    assert_first_step(adapters.Shot(lr=0.01), vit, loss, 0.01)


def test_cotta(vit):
    options = {"lr": 0.1, "optimiser": "sgd", "augment_below": 1, "augmentations": 3}
    random = first_draws()
    target = sum(vit(Views(None).jittered(X, random)) for _ in range(3)).detach() / 3
    loss = F.cross_entropy(vit(X), target.softmax(1))
    answer = assert_first_step(adapters.Cotta(**options, restore=0), vit, loss, 0.1)
    torch.testing.assert_close(answer, target)

    model = sg.adapt(vit, adapters.Cotta(**options, restore=0.3))
    model(X)
    source = model.adapter.network.source_weights()
    student, teacher = model.adapter.weights - source, model.adapter.teacher - source
    assert 0.28 < (student[teacher != 0] == 0).float().mean() < 0.32
    torch.testing.assert_close(1000 * teacher[student != 0], student[student != 0])


def test_memo(vit):
    answers = sg.adapt(vit, adapters.Memo(lr=0.01, augmentations=4))(X[:2])
    for image, answer in zip(X[:2, None], answers, strict=True):
        network = copy.deepcopy(vit)
        p = network(Views(None).augmix(image, 4, first_draws())).softmax(1).mean(0)
        (-p @ p.log()).backward()
        torch.optim.SGD(network.parameters(), 0.01).step()
        torch.testing.assert_close(answer, network(image)[0])
        assert not torch.allclose(answer, vit(image)[0])


def test_notes_normalisation_and_refresh():
    network = nn.Sequential(nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(768, 4)).double().eval()
    model = sg.adapt(network, adapters.Note(capacity=24, tolerance=4))
    variance, mean = torch.var_mean(X, (2, 3), keepdim=True)
    mean = F.softshrink(mean, 4 * math.sqrt((1 + 1e-5) / 256))
    variance = 1 + F.softshrink(variance - 1, 4 * (1 + 1e-5) * math.sqrt(2 / 255))
    torch.testing.assert_close(model(X), network[1:]((X - mean) / (variance + 1e-5).sqrt()))
    expected = [0.01 * X.mean((0, 2, 3)), 0.99 + 0.01 * X.var((0, 2, 3), correction=0)]
    torch.testing.assert_close(model.adapter.running["0"], torch.stack(expected))
    moved = model.adapter.weights - model.adapter.network.source_weights()
    torch.testing.assert_close(moved.abs(), torch.full_like(moved, 1e-4), rtol=0.01, atol=0)


def test_notes_reservoir_stays_balanced_on_a_sorted_stream():
    x, labels = images(200)
    model = sg.adapt(image_model(), adapters.Note(capacity=16))
    model(x[labels.argsort()])
    assert torch.tensor(model.adapter.labels).bincount().tolist() == [4, 4, 4, 4]


@pytest.mark.parametrize("layer", [nn.Linear(16, 5), nn.Conv2d(3, 5, 3)], ids=["linear", "conv"])
def test_pruning_changes_only_the_weights_gradient(layer):
    pruning, x = Pruning(), torch.randn(4, 3, 16, 16, requires_grad=True)
    pruning.shares["layer"] = 0.25
    output = pruning.call("layer", layer, layer.forward, x)
    assert torch.equal(output, layer(x))
    upstream, thin = torch.randn_like(output), x * (x.abs() > x.abs().quantile(0.75))
    expected = (
        *torch.autograd.grad(layer(x), x, upstream),
        *torch.autograd.grad(layer(thin), layer.weight, upstream),
    )
    torch.testing.assert_close(torch.autograd.grad(output, (x, layer.weight), upstream), expected)


def test_surgeon(vit):
    logits, limit = vit(X), 0.4 * math.log(4)
    h, view = entropy(logits), vit(Views(None).jittered(X, first_draws()))
    loss = ((limit - h).exp().detach() * h)[h < limit].mean()
    loss += 0.04 * F.cross_entropy(view, logits.softmax(1))
    model = sg.adapt(vit, adapters.Surgeon(lr=1, optimiser="sgd"))
    model(X)
    loss.backward()
    shares = model.adapter.pruning.shares
    assert len(shares) == 10 and min(shares.values()) < max(shares.values()) == 1
    for name, value in model.adapter.named_weights().items():
        source = vit.get_parameter(name)
        assert torch.allclose(source - value, source.grad) == (shares.get(name, 1) == 1)


def test_the_search_solves_a_badly_scaled_problem():
    scales, target = torch.logspace(0, 3, 8).double(), torch.arange(8.0)
    state = evolution.start(torch.zeros(8).double(), 1.0)
    for _ in range(400):
        draws = torch.randn(16, 8).double()
        losses = ((evolution.propose(state, draws) - target) * scales).square().sum(1)
        state = evolution.advance(state, draws, losses)
    assert (state["mean"] - target).abs().max() < 1e-4


def test_foa_lowers_its_loss_and_moves_features_back(vit):
    normal = images(64)[0].double()
    model = sg.adapt(vit, adapters.Foa(population=8), held_out=normal)
    for _ in range(5):
        model(X)
    foa = model.adapter
    foa.frozen = True

    def class_tokens(x, prompt):
        tokens = vit._pos_embed(vit.patch_embed(x))
        tokens = torch.cat([tokens[:, :1], prompt.expand(len(x), -1, -1), tokens[:, 1:]], 1)
        first = vit.blocks[0](tokens)
        return torch.cat([vit.blocks[1].norm1(first), vit.norm(vit.blocks[1](first))], 2)[:, 0]

    source = class_tokens(normal, torch.zeros(0, 24))

    def loss(prompt):
        phi = class_tokens(X, prompt)
        gap = (phi.mean(0) - source.mean(0)).square() + (phi.std(0) - source.std(0)).square()
        return entropy(vit.head(phi[:, 24:])).sum() + 0.4 * 24 / 64 * gap.sum()

    prompt = foa.best.view(3, 24)
    assert loss(prompt) < loss(torch.zeros(0, 24))
    features = class_tokens(X, prompt)[:, 24:] + source.mean(0)[24:] - foa.stream_mean
    torch.testing.assert_close(model(X), vit.head(features))


@pytest.mark.parametrize("library", ["transformers", "torchvision"])
def test_foa_finds_its_way_around_other_vision_transformers(library):
    if library == "torchvision":
        network = VisionTransformer(16, 4, 2, 2, 8, 16, num_classes=4)
        network.heads.head.reset_parameters()
    else:
        sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = transformers.ViTConfig(**sizes, intermediate_size=16, image_size=16, patch_size=4)
        network = transformers.ViTForImageClassification(config)
    guard = sg.Guard(network, detector=None, adapter=adapters.Foa(population=4))
    assert not any(guard.fit(images(16)[0])(X.float()).error)
    assert guard.adapter.source_moments.shape == (2, 16) and guard.adapter.search["mean"].any()


def test_sar_starts_again_when_its_loss_collapses(vit):
    for limit, restarted in ((None, False), (1.0, True)):
        model = sg.adapt(vit, adapters.Sar(restart_below=limit))
        model(X)
        assert (model.adapter.weights is None) == (model.adapter.mean_loss is None) == restarted


def test_eatas_anchor_holds_however_stiff_it_is(vit):
    distances = []
    for beta in (0, 1e12):
        adapter = adapters.Eata(beta=beta, lr=0.01, similarity_limit=2)
        model = sg.adapt(vit, adapter, held_out=images(32)[0].double())
        for _ in range(20):
            model(X)
        distances.append((model.adapter.weights - model.adapter.network.source_weights()).norm())
    assert distances[1] < distances[0] / 4


@pytest.mark.parametrize("affinity", ["neighbours", "rbf", "linear"])
def test_lame_sides_with_a_batch_of_one_class(affinity):
    features, labels, head = blobs(400)
    x = features[labels == 0] + 2 * torch.randn(int((labels == 0).sum()), 12)
    ours = sg.adapt(head, adapters.Lame(affinity=affinity))(x)
    assert (ours.argmax(1) == 0).sum() > (head(x).argmax(1) == 0).sum()


def test_t3a_reads_a_single_logit():
    head, x = nn.Linear(6, 1, bias=False), torch.randn(200, 6)
    assert ((sg.adapt(head, "t3a")(x) > 0) == (head(x) > 0)).float().mean() > 0.85


def test_shuffling_keeps_every_tile_whole():
    def tiles(x):
        return F.unfold(x, 4, stride=4).sort(2).values

    shuffled = shuffle_tiles(X, 4, first_draws())
    assert torch.equal(tiles(shuffled), tiles(X)) and not torch.equal(shuffled, X)
    assert shuffle_tiles(X[..., :15, :13], 4, first_draws()).shape == (24, 3, 15, 13)


@pytest.mark.parametrize("channels", [1, 3, 5])
def test_views_stay_within_the_pixel_range(channels):
    x = torch.rand(2, channels, 12, 20) * 4 - 2
    limits = torch.tensor([-2.0, 2.0]).view(2, 1, 1, 1)
    for views in (Views(None), Views(tuple(limits))):
        for made in (views.jittered(x, first_draws()), views.augmix(x[:1], 2, first_draws())):
            assert made.shape == x.shape and made.abs().max() <= 2.001
            assert not torch.allclose(made[0], x[0])
