"""A stage on ONNX Runtime: a `cpu` stage, or any stage of a reference run."""

from __future__ import annotations

from pathlib import Path
from typing import MutableMapping, Sequence

from jedic.arrays import Array
from jedic.bundle.manifest import Manifest, Stage
from jedic.runtime.host.libraries import check_onnxruntime
from jedic.runtime.host.sessions import Session
from jedic.runtime.programs import CpuLoader, HostProgram


class OnnxRuntimeLoader(CpuLoader):
    def check(self, manifest: Manifest) -> None:
        check_onnxruntime()

    def load(self, plan: Path, stage: Stage, device: str, plugins: Sequence[Path]) -> HostProgram:
        simulate, libraries = stage.precision == "int8", [*map(str, plugins)]
        return _Program(Session(plan, threads=self.threads, simulate=simulate, plugins=libraries))


class _Program(HostProgram):
    def __init__(self, session: Session) -> None:
        self._session: Session | None = session

    def run(self, arrays: MutableMapping[str, Array]) -> None:
        assert self._session is not None
        self._session.run_into(arrays)

    def close(self) -> None:
        self._session = None
