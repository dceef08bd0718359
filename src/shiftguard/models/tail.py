"""The operations that follow a model's last weights, which tell logits from an embedding.

Logits are products of features with one vector for each class, which are then at most scaled,
shifted, averaged or turned into probabilities. An embedding has passed an activation or a
normalisation since its last weights.
"""

from dataclasses import dataclass
from typing import Self

from shiftguard.models.flow import Node

_PRODUCTS = (
    *("linear", "linear_dynamic", "bilinear", "conv1d", "conv2d", "conv3d"),
    *("matmul", "rmatmul", "mm", "bmm", "addmm", "mv", "inner", "einsum", "tensordot"),
    *("cdist", "cosine_similarity", "pairwise_distance"),
)
_ENCODING = (
    *("relu", "relu6", "leaky_relu", "prelu", "elu", "selu", "celu", "gelu", "silu", "mish"),
    *("hardswish", "hardtanh", "tanh", "glu"),
    *("normalize", "layer_norm", "group_norm", "instance_norm", "rms_norm"),
    *("embedding", "embedding_bag", "lstm", "gru", "rnn_tanh", "rnn_relu"),
    *("multi_head_attention_forward", "scaled_dot_product_attention"),
)


@dataclass(frozen=True)
class Tail:
    products: list[Node]  # the last on each way to the output, the latest first
    steps: list[Node]  # what follows them

    @classmethod
    def of(cls, output: Node, rows: int) -> Self:
        products, steps, seen, stack = [], [], set(), [output]
        while stack:
            if (node := stack.pop()) in seen or not node.is_float:
                continue
            seen.add(node)
            if _is_product(node, rows):
                products.append(node)
            else:
                steps.append(node)
                stack += main_parents(node, rows)
        return cls(sorted(products, key=lambda node: -node.order), steps)

    def gives_logits(self) -> bool:
        if not self.products or any(map(self._encodes, self.steps)):
            return False
        # Products that feed each other and also the output are a residual stream.
        return not any(x in self.products for x in self.products[0].ancestors())

    def _encodes(self, step: Node) -> bool:
        if step.name == "tanh":  # c·tanh(z / c) only caps logits
            return not any(x.name in ("mul", "rmul") and x.parents == [step] for x in self.steps)
        if step.name == "relu" and step.parents == self.products:
            # SqueezeNet and Network in Network average a rectified map for each class.
            pooled = any("pool" in x.name or x.name in ("mean", "amax") for x in self.steps)
            return not (pooled and step.parents[0].is_pointwise)
        maps = step.name == "batch_norm" and len(step.shape) > 2
        return maps or step.name == "input" or step.name in _ENCODING


def main_parents(node: Node, rows: int) -> list[Node]:
    """Without those of one number for each row, such as a length or a temperature."""
    floats = [parent for parent in node.parents if parent.is_float]
    return [parent for parent in floats if parent.size > rows] or floats


def _is_product(node: Node, rows: int) -> bool:
    if len(node.parents) != 1:
        return False
    before = node.parents[0].size
    # A distance to prototypes is written for all classes at once, or for one after another.
    broadcast = node.name in ("sub", "rsub", "mul", "rmul") and node.size > before > rows
    reduced = node.name in ("sum", "norm", "linalg_norm") and before > node.size == rows
    return node.name in _PRODUCTS or broadcast or reduced
