from pathlib import Path
from typing import TYPE_CHECKING, Any, Dict, List, Optional

from typer import Argument, Option
from typing_extensions import Annotated

from jedic.cli import flags, output
from jedic.cli.flags import BackendOption, BundleArgument, PluginOption
from jedic.report.tables import Table, Text

if TYPE_CHECKING:
    from jedic.apps.benchmark import Benchmark

Inputs = Annotated[
    Optional[List[str]],
    Argument(
        metavar="[INPUT]...", help="What to measure on, as for run. Default: synthetic input."
    ),
]


def command(
    bundle: BundleArgument,
    inputs: Inputs = None,
    seconds: Annotated[float, Option(help="How long to measure.")] = 3.0,
    warm_up: Annotated[float, Option(metavar="SECONDS", help="How long to warm up.")] = 1.0,
    baseline: Annotated[
        bool, Option("--baseline", help="Also measure one batch at a time, with no overlap.")
    ] = False,
    trace: Annotated[
        Optional[Path], Option(metavar="FILE", help="Write a timeline for ui.perfetto.dev.")
    ] = None,
    layers: Annotated[
        bool, Option("--layers", help="Also time each layer, with TensorRT's profiler.")
    ] = False,
    every: Annotated[bool, Option("--all", help="As --layers, and list every kernel.")] = False,
    html: Annotated[
        flags.File, Option(metavar="FILE", help="As --layers, and write an HTML page.")
    ] = None,
    as_json: flags.Json = False,
    buffers: Annotated[Optional[int], Option(help="Batches that can be in flight.")] = None,
    pre_workers: Annotated[Optional[int], Option(help="Threads that decode and resize.")] = None,
    post_workers: Annotated[Optional[int], Option(help="Threads that post-process.")] = None,
    app: Annotated[
        flags.OptionalText, Option(help="In place of the bundle's own application.")
    ] = None,
    plugin: PluginOption = None,
    backend: BackendOption = None,
) -> None:
    """Measure a bundle's speed and latency, and find its bottleneck."""
    from functools import partial

    from jedic.apps import Source
    from jedic.apps.benchmark import bench, inputs_or_synthetic
    from jedic.autobuild import ensure_built
    from jedic.bundle.reader import Bundle, files_of
    from jedic.overwriting import refuse_overwriting
    from jedic.runtime.timeline import refuse_foreign_trace, write_trace

    opened = Bundle(bundle)
    refuse_overwriting(trace, [*files_of(opened), *(inputs or ()), *(plugin or ())])
    refuse_overwriting(trace, Source(inputs).files if inputs and trace else ())
    refuse_foreign_trace(trace)
    if by_layer := layers or every or html is not None:  # the only part that needs the compiler
        from jedic.report.page import refuse_foreign_page, write_page
        from jedic.tuning.kernels import time_kernels
        from jedic.tuning.layer_times import LayerTimes

        refuse_foreign_page(html)
        opened.require_graphs("--layers")
    with output.progress() as progress:
        ensure_built(opened, backend, plugins=plugin or (), progress=progress)
    with inputs_or_synthetic(inputs or (), opened.manifest, app) as frames:
        measure = partial(
            bench,
            bundle,
            frames,
            app=app,
            plugins=plugin or (),
            backend=backend,
            seconds=seconds,
            warm_up=warm_up,
        )
        result = measure(buffers=buffers, pre_workers=pre_workers, post_workers=post_workers)
        serial = measure(buffers=1, pre_workers=1, post_workers=1) if baseline else None
    times = None
    if by_layer:
        times = LayerTimes(Bundle(bundle), time_kernels(bundle, seconds, plugin or (), backend))
    if as_json:
        extra = {"baseline": _as_json(serial)} if serial else {}
        extra.update(times.to_json() if times else {})
        output.print_json({**_as_json(result), "made_up_input": not inputs, **extra})
    else:
        output.show(_text(result, serial, synthetic=not inputs))
        output.show(times.text(every=every) if times else iter(()))
    if trace is not None:
        write_trace(trace, result.spans)
    if times is not None and html is not None:
        write_page(html, times.page(_text(result, serial, synthetic=not inputs)))


def _as_json(result: "Benchmark") -> Dict[str, Any]:
    fields = {key: value for key, value in vars(result).items() if key != "spans"}
    return {**fields, "steps": [step._asdict() for step in result.steps]}


def _text(result: "Benchmark", serial: Optional["Benchmark"], *, synthetic: bool) -> Text:
    where = " (a reference run on the CPU)" if result.is_reference else ""
    what = "synthetic frames" if synthetic else "frames"
    yield f"Measured{where}, over {result.frames:,} {what}: {_speed(result)}"
    yield Table(
        ["step", "device", ">ms", ">busy"],
        [[s.name, s.devices, f"{s.ms:.2f}", f"{s.busy:.0%}"] for s in result.steps],
    )
    yield f"Bottleneck: {result.bottleneck}"
    if serial is not None:
        yield f"Baseline, with no overlap: {_speed(serial)}"
        yield f"The pipeline is {result.fps / serial.fps:.2f} times as fast."


def _speed(result: "Benchmark") -> str:
    latency = ", ".join(f"{name} {result.latency_ms[name]:.1f} ms" for name in ("p50", "p99"))
    return f"{result.fps:.1f} images/s; latency {latency}"
