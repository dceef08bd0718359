"""The false-alarm promise and the drift monitor on simulated traffic that has no drift."""

import argparse
from dataclasses import dataclass

import numpy as np
import torch
from scipy.stats import binom
from torch import nn

import shiftguard as sg

CLASSES, WIDTH = 8, 48
PROMISED = 0.05


class World:
    """Features around class centres, and a head that fits them. A run draws all from one seed."""

    def __init__(self, seed, shares=None, noise=None):
        self.random = np.random.default_rng(seed)
        self.centres = 1.2 * self.random.normal(size=(CLASSES, WIDTH)) + 1
        self.shares = np.full(CLASSES, 1 / CLASSES) if shares is None else np.array(shares)
        self.noise = np.ones(CLASSES) if noise is None else np.array(noise)
        self.model = nn.utils.skip_init(nn.Linear, WIDTH, CLASSES).requires_grad_(False)
        self.model.weight.copy_(torch.tensor(self.centres / 4))
        self.model.bias.copy_(torch.tensor(-(self.centres**2).sum(1) / 8))

    def rows(self, count, label=None, noise=1.0):
        drawn = self.random.choice(CLASSES, count, p=self.shares / self.shares.sum())
        labels = drawn if label is None else np.full(count, label)
        spread = (self.noise[labels] * noise)[:, None]
        return self.centres[labels] + spread * self.random.normal(size=(count, WIDTH))

    def frames(self, sizes, jitter):
        """Groups of these sizes, whose rows share all but `jitter` of the noise, with their ids."""
        group = np.repeat(np.arange(len(sizes)), sizes)
        shared = self.rows(len(sizes), noise=(1 - jitter**2) ** 0.5)[group]
        return shared + jitter * self.random.normal(size=shared.shape), group


@dataclass
class Traffic:
    held_out: np.ndarray
    stream: np.ndarray
    groups: np.ndarray | None = None  # of `held_out`, where the user names them
    population: np.ndarray | None = None  # for the rate, where `stream` is too short to show it


def distinct(world):
    return Traffic(world.rows(1000), world.rows(4000))


def stock_phrases(world):
    """15% of the rows are one of three odd inputs."""
    phrases = world.rows(3, noise=2.0)

    def draw(count):
        rows, stock = world.rows(count), world.random.random(count) < 0.15
        rows[stock] = phrases[world.random.integers(3, size=stock.sum())]
        return rows

    return Traffic(draw(1000), draw(4000))


def with_blanks(world, count, noise):
    rows = world.rows(count)
    rows[::8] = noise * world.random.normal(size=rows[::8].shape)
    return rows


def blank_frames(world):
    """One row in eight is blank, but for a sensor's noise."""
    return Traffic(with_blanks(world, 1000, 0.02), with_blanks(world, 4000, 0.02))


def dark_frames(world):
    """The same with five times the noise: a narrow mode of one class, and no repeated input."""
    return Traffic(with_blanks(world, 1000, 0.1), with_blanks(world, 4000, 0.1))


def zipf(world):
    """20,000 inputs, the k-th with a share of 1/k. Rarer ones are noisier."""
    rank = np.arange(1, 20_001)
    inputs = world.rows(len(rank), noise=0.8 + 0.03 * np.log(rank))
    held_out, stream = (
        world.random.choice(inputs, n, p=1 / rank / sum(1 / rank)) for n in (2000, 4000)
    )
    return Traffic(held_out, stream)


def copied_files(world):
    """Held-out rows are there one to three times, and the stream's once."""
    return Traffic(world.rows(600).repeat(world.random.integers(1, 4, 600), 0), world.rows(4000))


def videos(world, named=False):
    held_out, group = world.frames(np.full(100, 10), 0.1)
    stream = world.frames(np.full(400, 10), 0.1)[0]
    return Traffic(held_out, stream, group if named else None, world.rows(4000))


def named_videos(world):
    return videos(world, named=True)


def users(world):
    """Groups of 1 to about 30 rows that are alike and no near-duplicates, and come in any order."""
    held_out, group = world.frames(world.random.geometric(0.2, 400), 0.7)
    stream = world.frames(world.random.geometric(0.2, 800), 0.7)[0]
    return Traffic(held_out, world.random.permutation(stream), group, world.rows(4000))


def bursts(world):
    """Now and then a row is sent again, up to 100 times."""
    rows = world.rows(3000)
    counts = np.where(world.random.random(3000) < 0.01, world.random.integers(2, 100, 3000), 1)
    return Traffic(world.rows(1000), rows.repeat(counts, 0), population=rows)


def ties(world):
    """Four binary inputs around each class centre: 128 different rows."""

    def draw(count):
        rows = world.rows(count, noise=0.0)
        rows[:, :4] += 3 * world.random.integers(2, size=(count, 4))
        return rows

    return Traffic(draw(1000), draw(4000))


def hard_class(world):
    """The stream has only the class whose rows are noisier."""
    world.noise[0] = 1.3
    return Traffic(world.rows(3000), world.rows(2000, label=0))


def rare_class(world):
    """The same, where that class is one held-out row in fifty."""
    world.noise[0], world.shares[0] = 1.15, 1 / 56
    return Traffic(world.rows(1000), world.rows(2000, label=0))


def few_rows(world):
    return Traffic(world.rows(90), world.rows(4000))


KINDS = [
    *(distinct, few_rows, stock_phrases, blank_frames, dark_frames, zipf, copied_files),
    *(videos, named_videos, users, bursts, ties, hard_class, rare_class),
]


@dataclass
class Run:
    flagged: float  # the share of all rows
    holds: bool  # among the calibrated rows, less sampling error
    calibrated: float
    alarm: bool


def run(kind, seed):
    world = World(seed)
    traffic = kind(world)
    held_out = torch.tensor(traffic.held_out).float()
    if traffic.groups is not None:
        held_out = sg.Data(held_out, groups=traffic.groups)
    guard = sg.Guard(world.model, batch_size=256).fit(held_out)
    verdict = guard(torch.tensor(traffic.stream).float())
    calibrated, alarm = float(verdict.calibrated.float().mean()), guard.drift.alarm
    flags = verdict.unknown[verdict.calibrated]
    if traffic.population is not None:
        verdict = guard(torch.tensor(traffic.population).float())
        flags = verdict.unknown
    holds = int(flags.sum()) <= binom.ppf(0.95, len(flags), PROMISED) if len(flags) else True
    return Run(float(verdict.unknown.float().mean()), holds, calibrated, alarm)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--only", nargs="+", choices=[kind.__name__ for kind in KINDS])
    given = parser.parse_args()
    print(
        "| Traffic | Flagged | Runs in which the rate holds | Calibrated | Streams with an alarm |"
    )
    print("| --- " * 5 + "|")
    for kind in (x for x in KINDS if not given.only or x.__name__ in given.only):
        runs = [run(kind, given.first_seed + seed) for seed in range(given.runs)]
        means = np.mean([list(vars(x).values()) for x in runs], 0)
        print(f"| {kind.__name__} | " + " | ".join(f"{x:.1%}" for x in means) + " |", flush=True)


if __name__ == "__main__":
    main()
