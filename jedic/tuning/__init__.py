"""Find the best mapping by measuring on this machine."""

from jedic.tuning.session import Tuned, tune

__all__ = ["Tuned", "tune"]
