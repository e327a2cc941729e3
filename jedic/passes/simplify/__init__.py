"""Exact rewrites that leave fewer nodes, and more of them in forms that later passes know."""

from jedic.ir import Graph
from jedic.ir.graph import require_graph
from jedic.passes.simplify.exporters import clear_attention, merge_shuffles, pool_means
from jedic.passes.simplify.folding import fold_constants, remove_identities
from jedic.passes.simplify.fusion import fuse_batch_norms, fuse_pads


def simplify(graph: Graph) -> None:
    """Fold constants, fuse batch norms and pads, and drop what exporters leave behind."""
    require_graph(graph)
    fold_constants(graph)  # first, as the fusions need their parameters as constants
    remove_identities(graph)
    fuse_batch_norms(graph)
    fuse_pads(graph)
    pool_means(graph)
    merge_shuffles(graph)
    clear_attention(graph)
    graph.prune()
