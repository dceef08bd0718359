"""The demo's material: scikit-learn's handwritten digits, and a small network trained on some."""

from dataclasses import dataclass

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional as F

from shiftguard.core.stats.sampling import permutation

KNOWN_DIGITS = 7  # the network sees 0 to 6


@dataclass(frozen=True)
class Digits:
    """Images of [rows, 1, 8, 8], from 0 to 1.

    Args:
        train: Images and labels of the digits 0 to 6, to train a network on.
        held_out: More of these in-distribution digits, to fit a guard on.
        test: The rest of them.
        unknown: Images of 7, 8 and 9, which are out of distribution.
    """

    train: tuple[Tensor, Tensor]
    held_out: tuple[Tensor, Tensor]
    test: tuple[Tensor, Tensor]
    unknown: Tensor


def split_digits() -> Digits:
    """Loads the digits that come with scikit-learn, so it needs no network.

    Returns:
        The same split on every call.
    """
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    order = permutation(len(labels))
    images, labels = pixels[order].float().view(-1, 1, 8, 8) / 16, labels[order]
    known = labels < KNOWN_DIGITS
    parts = zip(*(x[known].tensor_split([400, 850]) for x in (images, labels)), strict=True)
    train, held_out, test = parts
    return Digits(train, held_out, test, unknown=images[~known])


def trained_network(images: Tensor, labels: Tensor) -> nn.Module:
    """Trains a small convolutional network with BatchNorm, in seconds and from a fixed seed.

    Args:
        images: [rows, 1, 8, 8], as in `Digits.train`.
        labels: [rows], from 0 to 6.

    Returns:
        The network, in eval mode.
    """
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = nn.Sequential(
            *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, padding=1, stride=2), nn.BatchNorm2d(32), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(512, 64), nn.ReLU(), nn.Linear(64, KNOWN_DIGITS)),
        )
        optimiser = torch.optim.AdamW(network.parameters(), 3e-3)
        for _ in range(30):
            for rows in torch.randperm(len(labels)).split(50):
                optimiser.zero_grad()
                F.cross_entropy(network(images[rows]), labels[rows]).backward()
                optimiser.step()
    return network.eval()


def fog(images: Tensor) -> Tensor:
    """Shifts digits to faint strokes on a grey ground.

    Args:
        images: One or several, from 0 to 1.

    Returns:
        The shifted images.
    """
    return 0.35 * images + 0.55
