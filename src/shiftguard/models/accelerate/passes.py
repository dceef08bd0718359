"""One pass of a model as a function from tensors to named tensors, which any runtime can take."""

from collections.abc import Collection, Sequence

from torch import Tensor, nn

from shiftguard.core import Inputs, Signals
from shiftguard.modalities import Vectors
from shiftguard.models.heads import states_in
from shiftguard.models.runner import Need, Run, Runner
from shiftguard.models.tap import Call, Taps

Shown = dict[str, Tensor]
BATCH, TOKENS = "batch", "tokens"  # the axes of any length


def tensors_of(inputs: Inputs) -> list[Tensor]:
    return [*inputs.args, *inputs.kwargs.values()]


def with_tensors(inputs: Inputs, tensors: Sequence[Tensor]) -> Inputs:
    kwargs = dict(zip(inputs.kwargs, tensors[len(inputs.args) :], strict=True))
    return Inputs(tuple(tensors[: len(inputs.args)]), kwargs)


def layout(inputs: Inputs) -> str | None:
    """Equal for the batches that one graph takes. None if they are not just tensors of rows."""
    tensors = tensors_of(inputs)
    if not all(isinstance(x, Tensor) and x.shape[:1] == inputs.main.shape[:1] for x in tensors):
        return None
    shapes = [[free_axes(inputs, x).get(*axis) for axis in enumerate(x.shape)] for x in tensors]
    return str([list(inputs.kwargs), shapes, [x.dtype for x in tensors]])


def free_axes(inputs: Inputs, tensor: Tensor) -> dict[int, str]:
    is_text = inputs.mask is not None and tensor.shape[:2] == inputs.mask.shape
    return {0: BATCH, 1: TOKENS} if is_text else {0: BATCH}


def sizes_of(inputs: Inputs) -> dict[str, int]:
    """Of the free axes."""
    main = inputs.main if inputs.mask is None else inputs.mask
    return {name: main.shape[at] for at, name in free_axes(inputs, main).items()}


def layer_names(needs: Collection[Need]) -> frozenset[str]:
    """What a pass shows for these needs, beside the features and logits."""
    pooled = (_pooled_name(need, path) for need in needs for path in need.pooled_layers())
    return frozenset(
        (*pooled, *(_output_name(x) for need in needs for x in need.recorded_layers()))
    )


def shown(run: Run, needs: Collection[Need]) -> Shown:
    """All that the needs will read of a pass."""
    found = {"features": run.signals.features}
    found |= {} if run.signals.logits is None else {"logits": run.signals.logits}
    found |= {_pooled_name(*key): x for key, x in run.pooled.items()}
    for path in (path for need in needs for path in need.recorded_layers()):
        found[_output_name(path)] = states_in(run.calls[path][-1].output)
    return found


def as_run(model: Runner, inputs: Inputs, needs: Collection[Need], found: Shown) -> Run:
    """The reverse of `shown`."""
    pooled = {
        (need, path): found[name]
        for need in needs
        for path in need.pooled_layers()
        if (name := _pooled_name(need, path)) in found
    }
    recorded = (path for need in needs for path in need.recorded_layers())
    calls = {path: [Call(None, found[_output_name(path)])] for path in recorded}
    signals = Signals(*model.answer(found["features"], found.get("logits")))
    return Run(model, inputs, None, calls, signals, pooled)


# A guard in int8 is saved with these two kinds of name.
def _pooled_name(need: Need, path: str) -> str:
    return f"{type(need).__name__}({','.join(need.pooled_layers())}) {path}"


def _output_name(path: str) -> str:
    return f"output {path}"


class Pass(nn.Module):
    """For an exporter. It leaves the probe out, so that one graph serves before `fit` and after."""

    def __init__(self, run: Run, needs: Collection[Need], network: nn.Module | None = None):
        """Repeats `run`, with `network` in place of its model's module."""
        super().__init__()
        self.network, self.training = run.model.module if network is None else network, False
        self.about = {name: getattr(run.model, name) for name in ("entry", "site", "pooling")}
        self.needs = tuple(need for need in needs if layer_names([need]))
        self.names = [name for name in shown(run, needs) if name != "logits"]
        self.names += ["logits"] * bool(run.model.site)
        # Zeros, since no row of the user's is to leave this process.
        rows = [x.new_zeros(1, *x.shape[1:]) for x in tensors_of(run.inputs)]
        self.example = with_tensors(run.inputs, rows)

    def prepared(self) -> "Pass":
        self.runner = Runner(self.network, None, Vectors(), **self.about)
        self.runner.taps = Taps(self.network, in_place=True)
        return self

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        found = shown(self.runner.run(with_tensors(self.example, tensors), self.needs), self.needs)
        return tuple(found[name] for name in self.names)
