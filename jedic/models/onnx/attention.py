"""The transformer operators of opset 23, spelt as TensorRT recognises and fuses them."""

from __future__ import annotations

import math

import numpy as np
import onnx_graphsurgeon as gs

from jedic.ir import Builder
from jedic.ir.nodes import attributes, operand

_SWAP_HEADS = [0, 2, 1, 3]
_ATTENTION_KEYS = {
    "is_causal", "kv_num_heads", "q_num_heads", "qk_matmul_output_mode", "scale", "softcap",
    "softmax_precision",
}  # fmt: skip


def is_plain_attention(node: gs.Node) -> bool:
    """Later opsets add sliding windows, and the lengths of an outside cache."""
    more = (value for key, value in attributes(node).items() if key not in _ATTENTION_KEYS)
    return all(value == -1 for value in more) and operand(node, 6) is None


def lower_attention(new: Builder, node: gs.Node) -> None:
    """softmax(Q K^T * scale + mask) V, for each head. A query that may see nothing gives zeros."""
    attrs = node.attrs
    queries = _by_head(new, node.inputs[0], attrs.get("q_num_heads"))
    keys, values = (_by_head(new, x, attrs.get("kv_num_heads")) for x in node.inputs[1:3])
    past = 0
    if (old_keys := operand(node, 4)) is not None:
        past = old_keys.shape[2]
        keys = new.op("Concat", old_keys, keys, axis=2)
        values = new.op("Concat", node.inputs[5], values, axis=2)
    _, heads, length, depth = queries.shape
    root = math.sqrt(attrs.get("scale", depth**-0.5))  # on each side, so that FP16 has room
    turned = new.op("Transpose", _for_each(new, keys, heads), perm=[0, 1, 3, 2])
    products = capped = new.op("MatMul", new.op("Mul", queries, root), new.op("Mul", turned, root))
    if cap := attrs.get("softcap"):
        capped = new.op("Mul", new.op("Tanh", new.op("Div", products, cap)), cap)

    masked, seen = capped, keys.shape[2]
    if (mask := operand(node, 3)) is not None:
        masked = new.op("Add", masked, _as_bias(new, mask, seen, queries.dtype))
    if attrs.get("is_causal"):
        ahead = np.triu(np.full((length, seen), -np.inf, queries.dtype), past + 1)
        masked = new.op("Add", masked, ahead)
    shares = new.op("Softmax", masked, axis=-1)
    if mask is not None:
        shares = new.op("Where", new.op("IsNaN", shares), 0.0, shares)
    y = new.op("MatMul", shares, _for_each(new, values, heads))

    shown = (products, capped, masked, shares)[attrs.get("qk_matmul_output_mode", 0)]
    results = _as_given(new, y, node.inputs[0]), keys, values, shown
    new.result(*(result for result, output in zip(results, node.outputs) if output.name))


def lower_rotary_embedding(new: Builder, node: gs.Node) -> None:
    """x * cos + partner(x) * sin, where the cosines of what is not rotated are 1."""
    x = _by_head(new, node.inputs[0], node.attrs.get("num_heads"))
    depth = x.shape[3]
    half = (node.attrs.get("rotary_embedding_dim") or depth) // 2
    rotated, rest = np.arange(2 * half), np.arange(2 * half, depth)
    if node.attrs.get("interleaved"):
        (angle, is_second), partner = np.divmod(rotated, 2), rotated ^ 1
    else:
        (is_second, angle), partner = np.divmod(rotated, half), (rotated + half) % (2 * half)

    def by_channel(table: gs.Tensor, otherwise: float) -> gs.Tensor:
        if (positions := operand(node, 3)) is not None:
            table = new.op("Gather", table, positions)
        table = new.op("Gather", new.op("Unsqueeze", table, [1]), angle, axis=3)
        return new.op("Pad", table, [0] * 7 + [len(rest)], otherwise) if len(rest) else table

    signs = np.append(2 * is_second - 1, 0 * rest).astype(x.dtype)
    sines = new.op("Mul", by_channel(node.inputs[2], 0.0), signs)
    across = new.op("Mul", new.op("Gather", x, np.append(partner, rest), axis=3), sines)
    y = new.op("Add", new.op("Mul", x, by_channel(node.inputs[1], 1.0)), across)
    _as_given(new, y, node.inputs[0])


def _by_head(new: Builder, x: gs.Tensor, heads: int) -> gs.Tensor:
    """Return batch x heads x tokens x depth."""
    if len(x.shape) == 4:
        return x
    return new.op("Transpose", new.op("Reshape", x, [*x.shape[:2], heads, -1]), perm=_SWAP_HEADS)


def _as_given(new: Builder, y: gs.Tensor, given: gs.Tensor) -> gs.Tensor:
    if len(given.shape) == 4:
        return y
    return new.op("Reshape", new.op("Transpose", y, perm=_SWAP_HEADS), [*given.shape[:2], -1])


def _for_each(new: Builder, x: gs.Tensor, heads: int) -> gs.Tensor:
    """In grouped-query attention, neighbouring heads share their keys and values."""
    owners = np.arange(heads) * x.shape[1] // heads
    return x if x.shape[1] == heads else new.op("Gather", x, owners, axis=1)


def _as_bias(new: Builder, mask: gs.Tensor, seen: int, dtype: np.dtype[np.generic]) -> gs.Tensor:
    never = np.array(-np.inf, dtype)
    if mask.dtype == np.bool_:
        mask = new.op("Where", mask, np.zeros((), dtype), never)
    pads = [0] * (2 * len(mask.shape) - 1) + [seen - mask.shape[-1]]
    return new.op("Pad", mask, pads, never) if pads[-1] else mask
