"""CoTTA."""

from dataclasses import replace

import torch
from torch import Tensor

from shiftguard.adapters._shared.forked import Seed
from shiftguard.adapters._shared.network import Scope
from shiftguard.adapters._shared.optimisers import Optimiser
from shiftguard.adapters._shared.terms import cross_entropy, symmetric_cross_entropy
from shiftguard.adapters._shared.views import Views, torch_generator
from shiftguard.adapters.base import Feed
from shiftguard.adapters.gradient import GradientAdapter
from shiftguard.core import Inputs, Signals
from shiftguard.models import TappedModel
from shiftguard.parts import Count, Fraction, streaming


class Cotta(GradientAdapter):
    """CoTTA: a mean teacher answers, and a student learns its answer.

    Wang et al., "Continual Test-Time Domain Adaptation", arXiv 2203.13591.

        L = CE(p_teacher, p_student)        θ_teacher ← m·θ_teacher + (1 − m)·θ_student

    If the source model is unsure of a batch of images, the teacher's answer is its mean over
    augmented views; a frozen teacher uses none. After each step, a few of the student's weights
    return to the source. Defaults are the paper's for CIFAR-10 below 100 classes, and from there on
    those for ImageNet, whose loss is symmetric.

    It also takes `GradientAdapter`'s `lr`, `optimiser`, `momentum`, `layers`, `reset_every`,
    `prior` and `min_rows`.

    Args:
        trains: Default "all".
        augment_below: The source's mean confidence under which views are used. By default 0.92, or
            0.1 from 100 classes on.
        restore: Each weight's chance to return at each step. By default 0.01, or 0.001 from 100
            classes on.
        teacher_momentum: m. Default 0.999.
        augmentations: The number of views. Default 32.
        seed: Of its random draws. The global generator is never used. Default 0.

    Raises:
        UnsoundError: As `GradientAdapter` does.
    """

    name = "cotta"
    trains: Scope = "all"
    augment_below: Fraction | None = None
    restore: Fraction | None = None
    teacher_momentum: Fraction = 0.999
    augmentations: Count = 32
    seed: Seed = 0

    teacher: Tensor | None = streaming()

    def bind(self, model: TappedModel) -> None:
        super().bind(model)
        self.views = Views.of(model)

    def default_optimiser(self) -> Optimiser:
        return "adam" if self.few_classes else "sgd"

    def default_lr(self, rows: int) -> float:
        if (self.optimiser or self.default_optimiser()) == "adam":
            # Adam at the CIFAR rate would wreck a transformer in a few steps.
            return (1e-3 if self.convolutional else 1e-5) * min(1, rows / 64)
        return (1e-2 if self.convolutional else 5e-3) * min(1, rows / 64)

    def forward(self, feed: Feed) -> Signals:
        if self.frozen:
            return self.run(feed.inputs, self.teacher)
        answer = self._teach(feed.inputs)
        rows = feed.may_learn(answer)
        inputs = replace(feed.inputs, keep_output=False)
        if rows.all():
            self._study(inputs, answer.z)
        elif rows.any():
            self._study(inputs[rows], self._teach(inputs[rows]).z)
        self.count_step()
        return answer

    def _teach(self, inputs: Inputs) -> Signals:
        signals = self.run(inputs, self.teacher)
        if not inputs.are_images:
            return signals
        inputs = replace(inputs, keep_output=False)
        source = signals if self.teacher is None else self.run(inputs)
        usual = 0.92 if self.few_classes else 0.1
        limit = usual if self.augment_below is None else self.augment_below
        if source.z.softmax(1).amax(1).nanmean() >= limit:
            return signals
        random, total = self.random(self.seed), torch.zeros_like(signals.z)
        images = inputs.main.to(total.device)
        for _ in range(self.augmentations):
            total += self.run(inputs.with_main(self.views.jittered(images, random)), self.teacher).z
        return replace(signals, logits=total / self.augmentations)

    def _study(self, inputs: Inputs, target: Tensor) -> None:
        weights, source = self.current_weights().requires_grad_(), self.network.source_weights()
        mismatch = cross_entropy if self.few_classes else symmetric_cross_entropy
        gradient = self.gradient(
            lambda: mismatch(target, self.run(inputs, weights).z).mean(), weights
        )
        self.step(gradient, len(inputs))
        student, teacher = self.current_weights(), source if self.teacher is None else self.teacher
        self.teacher = student.lerp(teacher, self.teacher_momentum)
        chance = (0.01 if self.few_classes else 0.001) if self.restore is None else self.restore
        generator = torch_generator(self.random(self.seed), source.device)
        draws = torch.rand(len(source), generator=generator, device=source.device)
        self.weights = torch.where(draws < chance, source, student)
