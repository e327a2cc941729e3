"""A stage on ONNX Runtime: a `cpu` stage, or any stage of a reference run."""

from __future__ import annotations

from pathlib import Path
from typing import MutableMapping, Sequence

from jedic.arrays import Array
from jedic.bundle.manifest import Stage
from jedic.runtime.host.sessions import Session
from jedic.runtime.programs import HostProgram


class OnnxRuntimeProgram(HostProgram):
    """Runs `cpu` stages, and every stage of a reference run. Its plan is the ONNX file itself."""

    def __init__(self, folder: Path, stage: Stage, threads: int, plugins: Sequence[str]) -> None:
        self._session: Session | None = Session(
            folder / (stage.reference or stage.onnx),
            threads=threads,
            simulate=stage.precision == "int8",
            plugins=plugins,
        )

    def run(self, arrays: MutableMapping[str, Array]) -> None:
        assert self._session is not None
        self._session.run_into(arrays)

    def close(self) -> None:
        self._session = None
