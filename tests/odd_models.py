"""Classifiers of `helpers.images` with unusual heads, all around one trained network."""

import copy
from collections import namedtuple
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F

from helpers import image_model

Pair = namedtuple("Pair", "embedding scores")
PRIOR = torch.tensor([1.5, -1.0, 0.0, 0.5])


@dataclass
class Result:
    features: torch.Tensor
    prediction: torch.Tensor


class Odd(nn.Module):
    """`finish(self, x)` gives the output. `body` gives 24 features and `head` 4 logits."""

    def __init__(self, finish):
        super().__init__()
        trained = image_model()
        self.maps, self.body, self.head = trained[:6], trained[:-1], trained[-1]
        self.twin_head, self.gate = copy.deepcopy(self.head), nn.Linear(24, 1)
        self.twin_head.weight.data += 0.1 * torch.randn(4, 24)
        self.matrix = nn.Parameter(self.head.weight.detach().T.clone())
        self.project, self.norm = nn.Linear(24, 24), nn.BatchNorm1d(4)
        self.pointwise = nn.Conv2d(24, 4, 1)
        self.pointwise.weight.data = self.head.weight.detach()[..., None, None].clone()
        self.register_buffer("prior", PRIOR.clone())
        self.norm.running_var += torch.arange(4)
        self.finish = finish
        self.eval()

    def z(self, x):
        return self.head(self.body(x))

    def forward(self, x):
        return self.finish(self, x)


def _in_place(m, x):
    z = m.z(x)
    z += m.prior
    return z.div_(2)


def _masked(m, x):
    z = m.z(x).clone()
    z[:, 1] = -torch.inf
    return z


def _both(order):
    def finish(m, x):
        features = m.body(x)
        return order(features, m.head(features))

    return finish


def _projected_first(m, x):
    features = m.project(m.body(x))
    return features, m.head(features)


def _by_hand(m, x):
    powers = m.z(x).exp()
    return powers / powers.sum(1, keepdim=True)


def _cosine_by_hand(m, x):
    h = m.body(x)
    return 8 * (h @ m.matrix) / (h.norm(dim=1, keepdim=True) * m.matrix.norm(dim=0))


# name: (the model's forward, the logits or probabilities in its output)
LINEAR = {
    "tempered softmax": (lambda m, x: (m.z(x) / 1.5).softmax(1), None),
    "prior": (lambda m, x: m.z(x) + m.prior, None),
    "prior in place": (_in_place, None),
    "prior and log-softmax": (lambda m, x: F.log_softmax(m.z(x) * 2 - m.prior, -1), None),
    "softmax by hand": (_by_hand, None),
    "features first": (_both(lambda h, z: (h, z)), lambda out: out[1]),
    "features last": (_both(lambda h, z: (z, h)), lambda out: out[0]),
    "projected features first": (_projected_first, lambda out: out[1]),
    "dict": (_both(lambda h, z: {"h": h, "out": [z]}), lambda out: out["out"][0]),
    "named tuple": (_both(Pair), lambda out: out.scores),
    "dataclass": (_both(Result), lambda out: out.prediction),
    "labels first": (_both(lambda h, z: (z.argmax(1), z)), lambda out: out[1]),
    "squeeze": (lambda m, x: m.head(F.adaptive_avg_pool2d(m.maps(x), 1).squeeze()), None),
    "squeeze and softmax": (
        lambda m, x: m.head(F.adaptive_avg_pool2d(m.maps(x), 1).squeeze()).softmax(1),
        None,
    ),
    "through numpy": (lambda m, x: m.head(torch.from_numpy(m.body(x).detach().numpy())), None),
}
NOT_LINEAR = {
    "flip average": lambda m, x: (m.z(x) + m.z(x.flip(3))) / 2,
    "flip average in one batch": lambda m, x: m.z(torch.cat([x, x.flip(3)])).view(2, -1, 4).mean(0),
    "average of probabilities": lambda m, x: torch.stack(
        [m.z(x).softmax(1), m.twin_head(m.body(x)).softmax(1)]
    ).mean(0),
    "two heads": lambda m, x: (m.head(h := m.body(x)) + m.twin_head(h)) / 2,
    "cosine": lambda m, x: 16 * F.linear(F.normalize(m.body(x)), F.normalize(m.head.weight)),
    "cosine by hand": _cosine_by_hand,
    "matrix": lambda m, x: m.body(x) @ m.matrix,
    "matrix on pooled maps": lambda m, x: m.maps(x).mean((2, 3)) @ m.matrix,
    "einsum": lambda m, x: torch.einsum("nd,dc->nc", m.body(x), m.matrix),
    "distances": lambda m, x: -torch.cdist(m.body(x), m.matrix.T),
    "distances by hand": lambda m, x: -(m.body(x)[:, None] - m.matrix.T).square().sum(2),
    "distances one by one": lambda m, x: torch.stack(
        [-(m.body(x) - centre).norm(dim=1) for centre in m.matrix.T], 1
    ),
    "rectified maps": lambda m, x: m.pointwise(m.maps(x)).relu().mean((2, 3)),
    "largest of the maps": lambda m, x: m.pointwise(m.maps(x)).amax((2, 3)),
    "learnt temperature": lambda m, x: m.head(h := m.body(x)) / F.softplus(m.gate(h)),
    "capped": lambda m, x: 30 * torch.tanh(m.z(x) / 30),
    "clamped": lambda m, x: m.z(x).clamp(-50, 50),
    "reordered": lambda m, x: m.z(x)[:, [2, 0, 3, 1]],
    "masked": _masked,
    "normalised": lambda m, x: m.norm(m.z(x)),
}
ENCODERS = {
    "pooled": lambda m, x: m.body(x),
    "squeezed": lambda m, x: F.adaptive_avg_pool2d(m.maps(x), 1).squeeze(),
    "unit length": lambda m, x: F.normalize(m.project(m.body(x))),
    "unit length by hand": lambda m, x: (h := m.project(m.body(x))) / h.norm(dim=1, keepdim=True),
    "pooler": lambda m, x: m.project(m.body(x)).tanh(),
    "layer norm": lambda m, x: F.layer_norm(m.project(m.body(x)), [24]),
    "residual": lambda m, x: (h := m.project(m.body(x))) + m.project(h.relu()),
}


def classifier(name):
    """The model, and a function from inputs to its own logits or probabilities."""
    finish, pick = LINEAR.get(name) or (NOT_LINEAR[name], None)
    model = Odd(finish)
    return model, torch.no_grad()(lambda x: pick(model(x)) if pick else model(x))


def assert_own_answer(verdict, own, tolerance=1e-4):
    """`own` holds logits, or probabilities or their logarithms."""
    assert torch.equal(verdict.label, own.argmax(1))
    ours = verdict.logits
    if torch.allclose(own.sum(1), torch.ones(1)) and own.min() >= 0:
        ours = ours.softmax(1)
    elif own.logsumexp(1).abs().max() < 1e-5:
        ours = ours.log_softmax(1)
    real = own.isfinite()
    margin = tolerance * float(own[real].abs().max())
    torch.testing.assert_close(ours[real], own[real], rtol=tolerance, atol=margin)
