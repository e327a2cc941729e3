"""Everything that can be asked of `compile`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Mapping, Optional, Sequence, Union

from jedic.files import StrPath
from jedic.runtime.plugins import onnxruntime_plugins

PerStage = Union[str, int, Sequence[Union[str, int, None]], None]  # one value, or one a stage
Progress = Callable[[str, int, Optional[int]], None]  # task, steps done, steps in all


def no_progress(task: str, done: int, total: int | None) -> None:
    """Stands where nobody watches."""


@dataclass(frozen=True)
class Options:
    """The options of `jedic compile`, under the same names. docs/cli.md describes each."""

    output: StrPath | None = None

    # The model
    weights: StrPath | None = None
    input_shape: Any = None
    batch: int | None = None
    classes: int | None = None
    app: str | None = None
    app_options: Mapping[str, Any] | None = None
    names: StrPath | Sequence[str] | None = None

    # The mapping
    target: str | None = None
    split: str | None = None
    precision: PerStage = None
    streams: PerStage = None
    buffers: int | None = None
    pin: Mapping[Any, str] | Sequence[str] | None = None
    exact: bool = False
    strict: bool = False
    max_loadables: int | None = None
    max_latency: float | None = None
    profile: StrPath | None = None

    # INT8
    calibration: Any = None
    calibration_method: str | None = None
    validation: Any = None
    annotations: StrPath | None = None
    max_loss: float | None = None
    layer_precision: Mapping[Any, str] | Sequence[str] | None = None

    # The build
    backend: str | None = None
    workspace: int | None = None
    aux_streams: PerStage = None
    dla_sram: PerStage = None
    cuda_graphs: PerStage = True
    timing_cache: StrPath | None = None
    plugins: Sequence[StrPath] = ()

    # Checks
    verify: bool = True
    dump_passes: StrPath | None = None
    progress: Progress = no_progress

    @property
    def libraries(self) -> list[str]:
        """The plugins that are ONNX Runtime's."""
        return [str(path) for path in onnxruntime_plugins([Path(path) for path in self.plugins])]
