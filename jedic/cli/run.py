"""jedic run"""

from contextlib import contextmanager
from pathlib import Path
from typing import Iterable, Iterator, List, Optional, Set

import typer
from typer import Argument, Option
from typing_extensions import Annotated

from jedic.cli import output
from jedic.cli.flags import JEDI, BackendOption, PluginOption, PreprocessOption
from jedic.errors import InputError
from jedic.options import flag_of

_APPS = (
    "yolo, yolo-heads, yolov5, yolov8, yolox, end2end, deepstream-yolo, darknet-onnx, mmdeploy, "
    "paddle, detr, rtdetr, rfdetr, table, centernet, classify, segment, depth, enhance, features, "
    "tensors, or your own as module:Class"
)
_JEDI_OPTIONS = {"config", "results", "power_log", "time_file"}


def command(
    bundle: Annotated[Optional[Path], Argument(help="A compiled model.", metavar="BUNDLE")] = None,
    inputs: Annotated[
        Optional[List[str]],
        Argument(
            metavar="INPUT...",
            help="Images, folders, globs, list files, videos, camera:N, URLs, .npy or .npz.",
        ),
    ] = None,
    results: Annotated[
        Optional[Path],
        Option(
            "--results", "-r", help="Save results: .json (COCO), .jsonl, .npz, or - for stdout."
        ),
    ] = None,
    threshold: Annotated[
        Optional[float],
        Option(help="Confidence threshold. [default: 0.25; with --annotations 0.005]"),
    ] = None,
    nms: Annotated[Optional[float], Option(help="IoU threshold of NMS. [default: 0.45]")] = None,
    draw: Annotated[
        Optional[Path], Option(help="Draw the results into a folder, or a video such as x.mp4.")
    ] = None,
    annotations: Annotated[
        Optional[Path],
        Option(help="Score against COCO JSON, data.yaml, a folder of labels, or a list."),
    ] = None,
    app: Annotated[Optional[str], Option(help=f"In place of the bundle's own: {_APPS}.")] = None,
    preprocess: PreprocessOption = None,
    app_option: Annotated[
        Optional[List[str]], Option(metavar="KEY=VALUE", help="Set an option of the application.")
    ] = None,
    names: Annotated[
        Optional[Path], Option(help="Class names: one on each line, or a data.yaml.")
    ] = None,
    limit: Annotated[Optional[int], Option(help="Stop after this many frames.")] = None,
    drop_oldest: Annotated[
        bool, Option("--drop-oldest", help="Drop live frames rather than fall behind.")
    ] = False,
    max_wait: Annotated[
        Optional[float],
        Option(metavar="MS", help="Send a partial batch after this long. [default: 40 if live]"),
    ] = None,
    retries: Annotated[
        Optional[int],
        Option(help="Attempts in a row to reopen a live source. [default: no limit]"),
    ] = None,
    append: Annotated[
        bool, Option("--append", help="Add to the .jsonl file of -r, as after a restart.")
    ] = False,
    then: Annotated[
        Optional[Path], Option(metavar="BUNDLE", help="Run this on each detection's crop.")
    ] = None,
    then_classes: Annotated[
        Optional[str], Option(metavar="A,B", help="With --then: only these classes.")
    ] = None,
    tile: Annotated[
        Optional[str],
        Option(
            metavar="[WxH]", help="Detect in overlapping tiles too. [default: the model's size]"
        ),
    ] = None,
    metrics: Annotated[
        Optional[str],
        Option(metavar="[HOST:]PORT", help="Serve Prometheus metrics, by default on loopback."),
    ] = None,
    pre_workers: Annotated[Optional[int], Option(help="Threads that decode and resize.")] = None,
    post_workers: Annotated[Optional[int], Option(help="Threads that post-process.")] = None,
    buffers: Annotated[Optional[int], Option(help="Batches in flight.")] = None,
    plugin: PluginOption = None,
    backend: BackendOption = None,
    config: Annotated[
        Optional[Path],
        Option("--config", "-c", help="Run such a file instead.", rich_help_panel=JEDI),
    ] = None,
    power_log: Annotated[
        Optional[Path],
        Option("--power-log", "-p", help="Log tegrastats here.", rich_help_panel=JEDI),
    ] = None,
    time_file: Annotated[
        Optional[Path],
        Option("--time-file", "-t", help="Write the seconds taken here.", rich_help_panel=JEDI),
    ] = None,
) -> None:
    """Run a bundle on images, video or tensors, or run a JEDI configuration file."""
    given = {name for name, value in locals().items() if value is not None and value is not False}
    if config is not None:
        _refuse(given - _JEDI_OPTIONS, "cannot be used with -c, whose file holds the settings")
        raise typer.Exit(_run_config(config, results, power_log, time_file))
    _refuse(given & {"power_log", "time_file"}, "needs a JEDI configuration file, -c FILE")
    if bundle is None or not inputs:
        raise InputError(
            "run needs a bundle and an input.",
            "Use: jedic run BUNDLE INPUT..., or: jedic run -c JEDI.cfg",
        )
    if max_wait is not None and not max_wait >= 0:
        raise InputError(f"--max-wait cannot be {max_wait:g}.", "Give milliseconds, from 0.")

    from jedic.apps import Source, run_bundle
    from jedic.apps.tasks.app_options import parse_options
    from jedic.autobuild import ensure_built
    from jedic.bundle.reader import Bundle

    flags = {"threshold": threshold, "nms": nms}
    options = {key: value for key, value in flags.items() if value is not None}
    source = Source(inputs, limit=limit, drop_oldest=drop_oldest, retries=retries)
    with _results_alone(results) as results:
        with output.progress() as progress:
            for path in filter(None, (bundle, then)):
                ensure_built(Bundle(path), backend, plugins=plugin or (), progress=progress)
            statistics = run_bundle(
                bundle,
                source,
                results=results,
                draw=draw,
                annotations=annotations,
                app=app,
                preprocess=preprocess,
                options={**parse_options(app_option or []), **options},
                names=names,
                plugins=plugin or [],
                backend=backend,
                buffers=buffers,
                pre_workers=pre_workers,
                post_workers=post_workers,
                progress=progress,
                append=append,
                max_wait=None if max_wait is None else max_wait / 1e3,
                then=then,
                then_classes=then_classes,
                metrics=metrics,
                tile=tile is not None and (tile or True),
            )
        _print(statistics.lines())
    raise typer.Exit(statistics.status)


def _run_config(
    config: Path, results: Optional[Path], power_log: Optional[Path], time_file: Optional[Path]
) -> int:
    from jedic.jedi import run_config

    with _results_alone(results) as results:
        with output.progress() as progress:
            outcome = run_config(
                config, results=results, power_log=power_log, time_file=time_file, progress=progress
            )
        _print(outcome.lines())
    return outcome.status


@contextmanager
def _results_alone(results: Optional[Path]) -> Iterator[Optional[Path]]:
    """Yield where to write the results. If that is stdout, nothing else may go there."""
    from jedic.apps.io.saving import descriptor_of

    if results is None or descriptor_of(results) != 1:
        yield results
        return
    with output.reserving_stdout() as descriptor:
        yield Path(f"/dev/fd/{descriptor}")


def _print(lines: Iterable[str]) -> None:
    for line in lines:
        output.say(line)


def _refuse(parameters: Set[str], reason: str) -> None:
    for name in sorted(parameters):
        word = "a bundle" if name in ("bundle", "inputs") else flag_of(name)
        raise InputError(f"{word} {reason}.", "See: jedic run --help")
