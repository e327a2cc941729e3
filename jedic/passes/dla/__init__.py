"""Predict what the DLA refuses, rewrite what can be rewritten, and move the rest to the GPU."""

from jedic.passes.dla.fitting import Fit, fit_to_dla
from jedic.passes.dla.verdicts import Verdict, layer_verdicts

__all__ = ["Fit", "Verdict", "fit_to_dla", "layer_verdicts"]
