"""The compiler's driver: a model and options in, a bundle out."""

from jedic.compiler.driver import compile, convert

__all__ = ["compile", "convert"]
