"""What a model's code asked about the size of its batch while it was traced.

A graph holds only the way that the code then took. So an engine is checked anew wherever one of
those questions gets another answer.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

KEY = "branches"  # in the graph's metadata

# A number, an axis by its name, or the name of an operation and its operands.
Question = int | str | list[Any]

_OPERATIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *x: sum(x),
    "Mul": lambda *x: math.prod(x),
    "And": lambda *x: all(x),
    "Or": lambda *x: any(x),
    "Not": operator.not_,
    "Max": max,
    "Min": min,
    "Pow": pow,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "FloorDiv": operator.floordiv,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "GreaterThan": operator.ge,
    "StrictLessThan": operator.lt,
    "StrictGreaterThan": operator.gt,
}


def questions(
    program: "torch.onnx.ONNXProgram", axes: Sequence[Mapping[int, str]]
) -> list[Question]:
    """`axes` names the free axes of the first inputs."""
    traced = program.exported_program
    assert traced is not None
    given = traced.graph_signature.user_inputs[: len(axes)]
    tensors = [x.meta["val"] for x in traced.graph.nodes if x.name in given]
    sizes = [(x.shape[at], free[at]) for x, free in zip(tensors, axes, strict=True) for at in free]
    nodes = [(size.node, name) for size, name in sizes if isinstance(size, torch.SymInt)]
    if not nodes:
        return []
    shapes, names = nodes[0][0].shape_env, {node.expr: name for node, name in nodes}
    assert shapes is not None

    def plain(term: Any) -> Question:
        if term.is_Integer:
            return int(term)
        return names.get(term) or [type(term).__name__, *map(plain, term.args)]

    deferred = (x for some in shapes.deferred_runtime_asserts.values() for x in some)
    checks: list[Any] = [*shapes.guards, *deferred]
    asked = dict.fromkeys(shapes.replace(x.expr) for x in checks)
    found = [plain(x) for x in asked if x.free_symbols and x.free_symbols <= names.keys()]
    for size, name in names.items():  # a plain comparison is kept only as a bound
        bounds = shapes.bound_sympy(size)
        found.append(["GreaterThan", name, int(bounds.lower)])
        found += [["LessThan", name, int(bounds.upper)]] if bounds.upper < 2**63 else []
    return found


def answers(asked: Sequence[Question], sizes: Mapping[str, int]) -> tuple[Any, ...]:
    """Equal for batches that take one way. Where that cannot be told, each size stands alone."""

    def value(term: Question) -> Any:
        if isinstance(term, list):
            return _OPERATIONS[term[0]](*map(value, term[1:]))
        return sizes[term] if isinstance(term, str) else term

    try:
        return tuple(map(value, asked))
    except (KeyError, ArithmeticError):
        return tuple(sizes.items())
