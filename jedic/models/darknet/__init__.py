"""Import the convolutional networks of AlexeyAB's darknet."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from jedic.apps.tasks.class_names import read_names
from jedic.errors import InputError
from jedic.ir import Graph
from jedic.models.darknet.cfg import read_cfg
from jedic.models.darknet.network import build_graph
from jedic.models.darknet.tkdnn import TkdnnFolder
from jedic.models.darknet.weights import Weights, WeightsFile


def load_darknet(
    cfg: Path,
    weights: Path | None = None,
    *,
    input_shape: tuple[int, ...] | None = None,
    batch: int | None = None,
    shapes_only: bool = False,
) -> Graph:
    """Import a cfg with its .weights file (by default, the one beside it) or tkDNN folder.

    With `shapes_only`, no weights are read and all are zero.
    """
    sections = read_cfg(cfg)
    if shapes_only:
        source = Weights()
    elif weights is not None or cfg.with_suffix(".weights").exists():
        source = open_weights(weights or cfg.with_suffix(".weights"))
    else:
        build_graph(cfg.stem, sections, Weights(), input_shape, batch)  # its own faults come first
        raise InputError(
            f"{cfg} has no weights: {cfg.with_suffix('.weights')} does not exist.",
            "Name the .weights file or tkDNN folder with --weights.",
        )
    graph = build_graph(cfg.stem, sections, source, input_shape, batch)
    if names := _names_beside(cfg, graph):
        graph.metadata["class_names"] = names
    return graph


def open_weights(path: Path) -> Weights:
    return TkdnnFolder(path) if path.is_dir() else WeightsFile(path)


def _names_beside(cfg: Path, graph: Graph) -> list[str] | None:
    """Return the cfg's own .names file, or else the only one near it with as many classes."""
    heads = graph.metadata["darknet"]["heads"]
    classes = heads[0]["classes"] if heads else graph.outputs[0].shape[1]
    fitting = {}
    for path in cfg.parent.glob("*.names"):
        with suppress(InputError):  # nobody asked for this file
            if len(names := read_names(path)) == classes:
                fitting[path.stem] = names
    return next(iter(fitting.values())) if len(fitting) == 1 else fitting.get(cfg.stem)
