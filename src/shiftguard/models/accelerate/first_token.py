"""Sparing a transformer the work on tokens that nothing reads.

Most classifiers read the first token alone. After the last attention, each layer takes a token at
a time, so the other tokens need not pass: that is three quarters of the last block.
"""

from onnxscript import ir

_ELEMENTWISE = frozenset(
    {"Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Erf", "Gelu", "Relu", "Sigmoid", "Tanh", "Cast"}
)
_RANK = 3  # rows, tokens, features


def narrow_to_first_token(graph: ir.Graph) -> None:
    narrowed: set[ir.Node] = set()
    for node in reversed(graph):
        if _is_by_token(node) and _only_first_is_read(node.outputs[0], narrowed):
            narrowed.add(node)
    nodes = [node for node in graph if node in narrowed]
    for number, node in enumerate(nodes):
        for at, value in enumerate(node.inputs):
            if value and _rank(value) == _RANK and value.producer() not in narrowed:
                node.replace_input_with(at, _first_of(value, node, f"first token {number} {at}"))
    for node in nodes:
        node.outputs[0].shape = None


def _is_by_token(node: ir.Node) -> bool:
    ranks = [_rank(x) for x in node.inputs if x]
    if node.domain or len(node.outputs) != 1 or _RANK not in ranks:
        return False
    if node.op_type == "MatMul":
        return ranks == [_RANK, 2]
    if node.op_type == "LayerNormalization":
        return node.attributes.get_int("axis", -1) in (-1, _RANK - 1) and set(ranks[1:]) == {1}
    return node.op_type in _ELEMENTWISE and set(ranks) <= {0, 1, _RANK}


def _only_first_is_read(value: ir.Value, narrowed: set[ir.Node]) -> bool:
    readers = value.consumers()
    return not value.is_graph_output() and all(x in narrowed or _takes_first(x) for x in readers)


def _takes_first(node: ir.Node) -> bool:
    if node.op_type != "Gather" or node.attributes.get_int("axis", 0) != 1 or not node.inputs[1]:
        return False
    index = ir.convenience.get_const_tensor(node.inputs[1])
    return index is not None and not index.numpy().any()


def _first_of(value: ir.Value, reader: ir.Node, name: str) -> ir.Value:
    index = ir.node("Constant", [], {"value_ints": [0]}, outputs=[ir.Value(name=f"{name} index")])
    first = ir.node("Gather", [value, *index.outputs], {"axis": 1}, outputs=[ir.Value(name=name)])
    reader.prepend([index, first])
    return first.outputs[0]


def _rank(value: ir.Value) -> int | None:
    return None if value.shape is None else len(value.shape)
