"""Compile and run JEDI configuration files."""

from __future__ import annotations

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Iterable, Sequence

from jedic.apps import Writer
from jedic.apps.instances import Instance, Outcome, run_instances
from jedic.apps.tasks.storing import task_of
from jedic.bundle.reader import Bundle
from jedic.errors import InputError
from jedic.files import StrPath, refuse_folder, write_bytes
from jedic.jedi.compiling import compile_instances
from jedic.jedi.config import Settings, read_config
from jedic.jedi.results import ImageRange, open_parts
from jedic.overwriting import refuse_foreign
from jedic.progress import Progress, no_progress

_RESULTS = "coco_results.json"  # JEDI always writes them


def compile_config(config: StrPath, *, progress: Progress = no_progress) -> list[Bundle]:
    """Do what `jedic compile -c` does: return each instance's bundle, kept in its `model_dir`."""
    return compile_instances(read_config(Path(config)), progress)


def run_config(
    config: StrPath,
    *,
    results: StrPath | None = None,
    power_log: StrPath | None = None,
    time_file: StrPath | None = None,
    progress: Progress = no_progress,
) -> Outcome:
    """Do what `jedic run -c` does, with its -r, -p and -t."""
    instances = read_config(Path(config))
    results = Path(results or _RESULTS)
    outputs = [Path(path) for path in (results, power_log, time_file) if path is not None]
    sources = [ImageRange(settings) for settings in instances]
    named = [Path(config), *(path for each in instances for path in each.paths.values())]
    _check_outputs(outputs, [*named, *(file for source in sources for file in source.files)])
    refuse_foreign(time_file, rb"\A[0-9]+\.[0-9]{6}\n\Z", "a time")
    bundles = compile_instances(instances, progress)
    with ExitStack() as opened:
        writers, files = open_parts(results, instances, bundles, sources, opened)
        running = list(map(_instance, instances, bundles, sources, writers))
        outcome = run_instances(running, power_log=power_log, progress=progress)
    outcome.results = files
    for statistics in outcome.statistics:
        statistics.preview = []
    if time_file is not None:
        write_bytes(Path(time_file), f"{outcome.seconds:.6f}\n".encode())
    return outcome


def _instance(settings: Settings, bundle: Bundle, source: ImageRange, writer: Writer) -> Instance:
    stored = task_of(bundle.manifest).options
    threshold = {"threshold": stored["threshold"]} if "threshold" in stored else {}
    return Instance(
        bundle,
        source,
        writers=[writer],
        annotations=settings.optional(
            "label_path" if settings.app == "classify" else "annotation_path"
        ),
        options={**threshold, **settings.detector_options},  # scoring would lower the threshold
        pre_workers=settings.pre_workers,
        post_workers=settings.post_workers,
    )


def _check_outputs(outputs: Sequence[Path], inputs: Iterable[Path]) -> None:
    """Refuse now what would otherwise come to light after a long build and run."""
    taken = {path.resolve(): "an input" for path in inputs}
    for path in outputs:
        refuse_folder(path)
        if path.exists() and not path.is_file():
            continue  # such as /dev/null
        if not os.access(next(p for p in (path, *path.resolve().parents) if p.exists()), os.W_OK):
            raise InputError(f"cannot write {path}.", "Choose a place that you can write to.")
        if path.resolve() in taken:
            raise InputError(
                f"writing {path} would overwrite {taken[path.resolve()]}.", "Name another file."
            )
        taken[path.resolve()] = "another output"
