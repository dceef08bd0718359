"""What a job that has the model tells later ones, so that they can do without its library.

Importing timm or transformers takes longer than judging a hundred rows. A brief names the model's
graph in the cache, and holds the module's own answers to some seeded inputs, by which that graph is
checked. The weights stay in the model's file, where they are found by their digests.
"""

from collections.abc import Collection
from itertools import product
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor

from shiftguard.core import Inputs
from shiftguard.errors import require
from shiftguard.modalities.image.recipe import ImageRecipe
from shiftguard.modalities.text.tokenizer import Tokenizer
from shiftguard.models.accelerate import graphs, passes
from shiftguard.models.accelerate.shipping import weights_of
from shiftguard.models.fingerprints import Digests, digest_of
from shiftguard.models.loading import Origin
from shiftguard.models.repository import Repository
from shiftguard.models.runner import Need, Run
from shiftguard.models.tapped import TappedModel
from shiftguard.parts import Part

_WEIGHTS = "model.safetensors"
_LENGTHS = [2**power + 1 for power in range(1, 10)]  # one of each class of size
_KEPT_VALUES = 4096  # of each answer


class Trial(Part, tag="trial"):
    """The module's answers to `seeded_inputs`."""

    rows: int
    tokens: int
    sizes: dict[str, int]  # of the free axes
    answers: dict[str, Tensor]


class Brief(Part, tag="brief"):
    name: str
    file: str  # of the weights
    settings: str | None
    origin: dict[str, Any]
    digests: Digests
    width: int
    facts: dict[str, Any]
    in_file: Digests | None = None  # by the names that the weights have there
    graph: str | None = None  # a model in int8 brings its own
    layout: str | None = None  # of the inputs that it takes
    layers: tuple[str, ...] = ()  # that it shows
    tables: dict[str, Tensor] | None = None  # which the module computes, and no file holds
    trials: tuple[Trial, ...] = ()

    @classmethod
    def of(cls, model: TappedModel, digests: Digests, needs: Collection[Need]) -> Self:
        """Orders the graph too, if the cache lacks it.

        Raises:
            ShiftguardError: Nothing can stand in for this model.
        """
        assert model.name and model.width
        origin = Origin.of(model.module)
        path = Repository(model.name, origin.revision).find(_WEIGHTS)
        require(path, f"it has no {_WEIGHTS}")
        assert path is not None
        known = (model.settings, vars(origin), digests, model.width, model.facts)
        brief = cls(model.name, str(path), *known)
        saved = model.module.state_dict()
        brief.tables = {k: x for k, x in weights_of(model.module).items() if k not in saved}
        brief.in_file = {k: digest_of(x) for k, x in safetensors.torch.load_file(path).items()}
        require({*brief.in_file.values()} >= {*digests.values()}, "its library converts weights")
        if not model.int8:
            brief._try(model, needs)
        return brief

    def weights(self) -> dict[str, Tensor]:
        """By their names in the module, whatever the file calls them.

        Raises:
            ShiftguardError: The model's files have changed.
        """
        tensors = safetensors.torch.load_file(self.file)
        in_file = {name: digest_of(x) for name, x in tensors.items()}
        settings = Repository(self.name, self.origin["revision"]).settings_digest()
        require((settings, in_file) == (self.settings, self.in_file), "its files have changed")
        found = {in_file[name]: x for name, x in tensors.items()}
        return {name: found[x] for name, x in self.digests.items()} | (self.tables or {})

    def _try(self, model: TappedModel, needs: Collection[Need]) -> None:
        lengths = {min(x, getattr(model.modality, "window", 0)) for x in _LENGTHS}
        for tokens, rows in product(sorted(lengths), (1, 2)):
            run = model.run(seeded_inputs(model, rows, tokens), needs)
            if self.graph is None:  # first, since it may be known not to convert
                self.graph = graphs.ordered(passes.Pass(run, needs))
                self.layout, self.layers = passes.layout(run.inputs), (*passes.layer_names(needs),)
            self.trials += (Trial(rows, tokens, passes.sizes_of(run.inputs), sampled(run, needs)),)


def seeded_inputs(model: TappedModel, rows: int, tokens: int) -> Inputs:
    random, tokenizer = torch.Generator().manual_seed(0), model.modality
    if not isinstance(tokenizer, Tokenizer):
        (spec,) = (model.signature or {}).values()
        return Inputs((torch.randn(rows, *spec["shape"], generator=random),))
    backend, texts = tokenizer.backend, []
    least = tokenizer.frame.before + tokenizer.frame.after + 1
    for row in range(1, rows + 1):  # the second is shorter, and so padded
        drawn = torch.randint(backend.get_vocab_size(), (2 * tokens,), generator=random)
        text = f"{tokenizer.prefix}a {backend.decode(drawn.tolist())}"
        words = backend.encode(text, add_special_tokens=False)
        words.truncate(max(least, tokens // row) - len(backend.encode("")))
        texts.append(backend.post_process(words))
    return tokenizer.collate(texts).entries(slice(None))


def sampled(run: Run, needs: Collection[Need]) -> dict[str, Tensor]:
    shown = passes.shown(run, needs).items()
    return {name: x.flatten()[:: x.numel() // _KEPT_VALUES | 1].clone() for name, x in shown}


def require_suitable(model: TappedModel, needs: Collection[Need]) -> None:
    modality, accelerator = model.modality, model.accelerator
    own_code = isinstance(modality, Tokenizer | ImageRecipe) and not getattr(modality, "grey", 0)
    require(model.name and own_code and not model.shares_inputs, "it needs its library's code")
    require(
        (model.int8 or (accelerator and not accelerator.has_failed))
        and all(need.portable for need in needs)
        and not (model.in_pairs or model.rows_interact),
        "it runs in PyTorch",
    )
    graphs.require_convertible(model.module)
