"""JEDI's configuration files."""

from jedic.jedi.commands import compile_config, run_config

__all__ = ["compile_config", "run_config"]
