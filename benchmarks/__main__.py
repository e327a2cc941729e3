"""Run the benchmarks that are named, or those of `make bench`."""

from __future__ import annotations

import argparse
import compileall
import logging
import tempfile
from importlib import import_module
from pathlib import Path

import jedic
from benchmarks.settings import Settings

USUAL = ("detection", "host", "scheduler", "split", "growth", "startup", "compiling")
NAMES = (*USUAL, "gpu", "dla", "int8", "comparing")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(NAMES))
    parser.add_argument("--rounds", type=int, help="turns that each contender gets")
    parser.add_argument("--only", default="", help="a network, or a case of growth or gpu")
    parser.add_argument(
        "--data",
        type=Path,
        default=Path("../shared/data"),
        help="a folder with coco/, modern/ and darknet/trained/",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"there is no benchmark {min(unknown)!r}")
    logging.getLogger("jedic").setLevel(logging.ERROR)
    compileall.compile_dir(jedic.__path__[0], quiet=2)  # as pip has done for the peers
    for name in arguments.names or USUAL:
        with tempfile.TemporaryDirectory(prefix="jedic-bench-") as scratch:
            settings = Settings(Path(scratch), arguments.data, arguments.rounds, arguments.only)
            import_module(f"benchmarks.{name}").measure(settings)


if __name__ == "__main__":
    main()
