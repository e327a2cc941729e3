"""Passes: plain functions that edit a graph in place."""

from jedic.passes.dead_code import remove_dead_code, remove_identities
from jedic.passes.folding import fold_constants
from jedic.passes.fusion import fuse_batch_norms, fuse_pads

# Folding comes first because the fusions need their parameters as constants.
SIMPLIFY = (fold_constants, remove_identities, fuse_batch_norms, fuse_pads, remove_dead_code)

__all__ = [
    "SIMPLIFY",
    "fold_constants",
    "fuse_batch_norms",
    "fuse_pads",
    "remove_dead_code",
    "remove_identities",
]
