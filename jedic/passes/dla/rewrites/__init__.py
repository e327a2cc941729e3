"""Rewrites into what the DLA takes.

A rewrite is a function of a builder and the last node of a pattern. It returns the tensor that
replaces that node's result, or None. It need not check that its own nodes are legal: the driver
keeps a rewrite only if it removes a node that the DLA refuses and adds none, and if its nodes
compute what the old ones did.
"""

from __future__ import annotations

import logging
from typing import Callable, Collection, Mapping, NamedTuple, Optional

import onnx_graphsurgeon as gs

from jedic.ir import Builder, Graph
from jedic.ir.nodes import (
    STAGE,
    TAG_PREFIX,
    describe,
    is_float,
    is_op,
    is_static,
    layer_of,
    producer,
    reads,
    writes,
)
from jedic.passes.dla.rewrites import arithmetic, convolutions, curves, movement, pools
from jedic.passes.dla.rewrites.checking import computes_the_same
from jedic.passes.dla.rules import refusal
from jedic.passes.fp16.overflows import FP16_MAX, largest_magnitude
from jedic.passes.simplify.folding import remove_identities
from jedic.targets import Dla

REWRITTEN = TAG_PREFIX + "rewritten"  # marks new nodes until placement is settled

_log = logging.getLogger(__name__)


class RewriteRule(NamedTuple):
    name: str
    build: Callable[[Builder, gs.Node, Dla], Optional[gs.Tensor]]
    max_error: float | None = None  # on [-16, 16]; None if it is exact
    backwards: bool = False  # meet the longest pattern before its parts


REWRITES = (
    # Whole activations go first, before their parts are taken for plain arithmetic.
    RewriteRule("Mish from sigmoids", curves.mish, curves.MISH_ERROR),
    RewriteRule("GELU from a sigmoid", curves.gelu, curves.GELU_ERROR),
    RewriteRule("HardSigmoid or HardSwish as scale and clip", arithmetic.hard_sigmoid),
    RewriteRule("Clip as a clipped ReLU", arithmetic.clip),
    RewriteRule("reordering as a convolution", movement.as_convolution, backwards=True),
    RewriteRule("strided slice as a pool", movement.strided_slice),
    RewriteRule("unequal shortcut as slice, add and concat", movement.unequal_shortcut),
    RewriteRule("zero padding as a convolution", movement.zero_padding),
    RewriteRule("Resize by scales", movement.resize_by_scales),
    RewriteRule("wide max pool as a chain", pools.max_pool),
    RewriteRule("average as small pools", pools.average),
    # After the pools, which leave the Reshape that this moves along.
    RewriteRule("fully connected layer as a convolution", convolutions.past_flatten),
    RewriteRule("transposed convolution without padding or groups", convolutions.transposed),
    RewriteRule("convolution in parts", convolutions.in_parts),
    RewriteRule("constant arithmetic as a scale", arithmetic.constant_operand),
    RewriteRule("broadcast as a resize", arithmetic.broadcast),
    RewriteRule("Reshape set apart from a slice or concat", movement.isolate_reshape),
)


def rewrite_for_dla(
    graph: Graph, dla: Dla, eligible: Callable[[gs.Node], bool], *, exact: bool
) -> dict[RewriteRule, list[int]]:
    """Rewrite the eligible nodes. Return the layers in which each rewrite was applied."""
    applied: dict[RewriteRule, list[int]] = {}
    checked: set[tuple[str, ...]] = set()
    for rewrite in REWRITES:
        if exact and rewrite.max_error is not None:
            continue
        for node in graph.nodes[:: -1 if rewrite.backwards else 1]:
            layer = layer_of(node)
            if layer is not None and _try(graph, node, rewrite, dla, eligible, checked):
                applied.setdefault(rewrite, []).append(layer)
    if applied:
        remove_identities(graph)
    return {rewrite: sorted(set(layers)) for rewrite, layers in applied.items()}


def repeat_approximations(graph: Graph, dla: Dla, layers: Mapping[str, Collection[int]]) -> None:
    """Apply the approximations alone, each to the layers that are listed under its name."""
    checked: set[tuple[str, ...]] = set()
    for rewrite in (each for each in REWRITES if each.max_error is not None):
        for node in graph.nodes:
            if layer_of(node) in layers.get(rewrite.name, ()):
                _try(graph, node, rewrite, dla, lambda node: True, checked)


def _try(
    graph: Graph,
    node: gs.Node,
    rewrite: RewriteRule,
    dla: Dla,
    eligible: Callable[[gs.Node], bool],
    checked: set[tuple[str, ...]],
) -> bool:
    tensors = (*reads(node), *writes(node))
    if len(writes(node)) != 1 or not eligible(node) or not all(map(is_static, tensors)):
        return False
    with graph.replace(node) as new:
        if (result := rewrite.build(new, node, dla)) is None:
            new.discard()
            return False
        old = _pattern(node, {result.name, *(t.name for made in new.nodes for t in made.inputs)})
        if not _gains(old, new.nodes, result, dla, eligible) or not _holds(
            rewrite, old, new, result, checked
        ):
            new.discard()
            return False
        new.result(result)
        for made in new.nodes:
            made.attrs[REWRITTEN] = 1
    return True


def _gains(
    old: list[gs.Node],
    made: list[gs.Node],
    result: gs.Tensor,
    dla: Dla,
    eligible: Callable[[gs.Node], bool],
) -> bool:
    if not all(eligible(n) and n.attrs.get(STAGE) == old[0].attrs.get(STAGE) for n in old):
        return False
    # A result of fewer than four dimensions needs one last Reshape, which the GPU does.
    if len(result.shape) != 4 and len(made) > 1 and is_op(made[-1], "Reshape"):
        made = made[:-1]
    is_needed = any(refusal(n, dla) for n in old)
    return is_needed and not any(refusal(n, dla) or _overflows(n) for n in made)


def _holds(
    rewrite: RewriteRule,
    old: list[gs.Node],
    new: Builder,
    result: gs.Tensor,
    checked: set[tuple[str, ...]],
) -> bool:
    """Run the old nodes and the new. An activation is the same everywhere, so once is enough."""
    spelling = rewrite.name, *(node.op for node in old)
    if spelling in checked:
        return True
    if not computes_the_same(old, new.nodes, result, new.opsets, rewrite.max_error):
        _log.warning(
            "the rewrite %r would change the result of %s, so it was not applied. This is a fault "
            "in jedic.",
            rewrite.name,
            describe(old[0]),
        )
        return False
    if rewrite.max_error is not None:
        checked.add(spelling)
    return True


def _overflows(node: gs.Node) -> bool:
    """The reciprocal of a tiny divisor, say, is infinite in the DLA's FP16."""
    constants = (t for t in node.inputs if isinstance(t, gs.Constant) and is_float(t))
    return any(largest_magnitude(tensor.values) > FP16_MAX for tensor in constants)


def _pattern(last: gs.Node, still_read: set[str]) -> list[gs.Node]:
    """Return the nodes between the tensors that a rewrite reads and the one that it replaces."""
    found, seen = [last], {last.name}
    for node in found:
        for source in (producer(t) for t in reads(node) if t.name not in still_read):
            if source is not None and source.name not in seen:
                found.append(source)
                seen.add(source.name)
    return found
