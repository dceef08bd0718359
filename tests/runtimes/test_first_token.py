"""A graph leaves out the tokens that nothing reads, and no others."""

import numpy as np
import onnx
import pytest
import torch
from onnxscript import ir
from torch import nn

from shiftguard.models.accelerate.conversion import PASS_OPSET, traced
from shiftguard.models.accelerate.engine import session_of
from shiftguard.models.accelerate.first_token import narrow_to_first_token

TOKENS = WIDTH = 6  # equal, so that a wrong axis would go unnoticed by its shape


class Block(nn.Module):
    def __init__(self, end):
        super().__init__()
        self.end, self.table = end, nn.Parameter(torch.randn(TOKENS, WIDTH))
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU())

    def forward(self, x):
        x = x + x.mean(1, keepdim=True).exp()
        return self.end(self, x + self.mlp(x))


def tokens_in_the_mlp(model):
    graph = onnx.shape_inference.infer_shapes(model).graph
    (name,) = (node.output[0] for node in graph.node if node.op_type == "Gelu")
    (value,) = (x for x in graph.value_info if x.name == name)
    return value.type.tensor_type.shape.dim[1].dim_value


@pytest.mark.parametrize(
    ("end", "tokens"),
    [
        (lambda block, x: x[:, 0], 1),
        (lambda block, x: (x * block.table[None] + block.table[0]).tanh()[:, 0], 1),
        (lambda block, x: x[:, 1], TOKENS),
        (lambda block, x: x[:, :, 0], TOKENS),
        (lambda block, x: x[:, 0] + x.mean(1), TOKENS),
        (lambda block, x: (x[:, 0], x), TOKENS),
        (lambda block, x: (x + block.table)[:, 0], TOKENS),
        (lambda block, x: (block.table @ x)[:, 0], TOKENS),
        (lambda block, x: x.softmax(1)[:, 0], TOKENS),
        (lambda block, x: nn.functional.layer_norm(x, (TOKENS, WIDTH))[:, 0], TOKENS),
    ],
)
def test_only_unread_tokens_are_left_out(end, tokens):
    torch.manual_seed(0)
    block, rows = Block(end).eval(), torch.randn(3, TOKENS, WIDTH)
    model = traced(block, [rows], input_names=["x"], opset_version=PASS_OPSET).model
    narrow_to_first_token(model.graph)
    proto = ir.to_proto(model)
    found = session_of(proto.SerializeToString(), {}).run(None, {"x": rows.numpy()})
    expected = block(rows)
    for own, exact in zip(found, expected if len(found) > 1 else [expected], strict=True):
        np.testing.assert_allclose(own, exact.detach(), atol=1e-5)
    assert tokens_in_the_mlp(proto) == tokens
