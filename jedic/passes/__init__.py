"""Passes. Each of these works by itself on any graph; `jedic.PASSES` runs them for a bundle."""

from jedic.passes.dla.fitting import fit_to_dla
from jedic.passes.embed.ends import embed
from jedic.passes.int8.post_training import quantize
from jedic.passes.partition.stages import split
from jedic.passes.simplify import simplify

__all__ = ["embed", "fit_to_dla", "quantize", "simplify", "split"]
