"""Find the back ends that serve a bundle's stages."""

from __future__ import annotations

import shlex
from contextlib import suppress
from typing import Mapping, NamedTuple

from jedic.bundle.manifest import Manifest
from jedic.errors import InputError, Unavailable, choose
from jedic.extensions import import_class, installed
from jedic.runtime.host.onnxruntime import OnnxRuntimeLoader
from jedic.runtime.host.openvino import OpenVinoLoader
from jedic.runtime.programs import Loader
from jedic.runtime.tensorrt.engines import RtxLoader, TensorRTLoader

GROUP = "jedic.backends"


class BuiltIn(NamedTuple):
    loader: type[Loader]
    # Named, since only a machine that builds imports it. One for `cpu` stages has no plans.
    builder: str | None = None


BACKENDS: Mapping[str, BuiltIn] = {  # for each kind of stage, the best first
    "tensorrt": BuiltIn(TensorRTLoader, "jedic.backends.tensorrt.engine_builder:TensorRT"),
    "tensorrt-rtx": BuiltIn(RtxLoader, "jedic.backends.tensorrt.engine_builder:TensorRTRtx"),
    "openvino": BuiltIn(OpenVinoLoader),
    "onnxruntime": BuiltIn(OnnxRuntimeLoader),
}
CPU_BACKENDS = [name for name, backend in BACKENDS.items() if backend.builder is None]


def cpu_backend(*names: str | None) -> str | None:
    """Return the first of these back ends that is one for `cpu` stages."""
    spelt = (name.strip().lower() for name in names if name)
    return next((name for name in spelt if name in CPU_BACKENDS), None)


def backend_name(manifest: Manifest, asked: str | None) -> str:
    """Return the GPU's back end: the one asked for now, or the bundle's, or the best one here."""
    if asked is not None and not cpu_backend(asked):
        return asked
    if manifest.backend is not None and not cpu_backend(manifest.backend):
        if ":" in manifest.backend:
            raise InputError(
                f"the bundle names the back end {manifest.backend!r}, which is code to import.",
                f"If you trust it, allow that with: --backend {shlex.quote(manifest.backend)}",
            )
        return manifest.backend
    if manifest.target.partition("@")[0] == "gpu":
        for name in (x for x in (*BACKENDS, *installed_backends()) if x not in CPU_BACKENDS):
            with suppress(Unavailable):
                find_loader(name).check(manifest)
                return name
    return "tensorrt-rtx" if manifest.target == "rtx" else "tensorrt"


def find_loader(name: str, *, to_build: bool = False) -> Loader:
    """Return a built-in back end, an installed one, or the one at `module:Class`."""
    name = known_backend(name)
    if (own := BACKENDS.get(name)) is None:
        path = name if ":" in name else installed_backends()[name]
    elif to_build and own.builder is not None:
        path = own.builder
    else:
        return own.loader()
    kind: type[Loader] = import_class(path, Loader, "back end")
    return kind()


def known_backend(name: str) -> str:
    """Return a back end's name as it is spelt, or refuse it. Nothing is imported."""
    if ":" in name or name in BACKENDS:
        return name
    return choose("back end", name, [*BACKENDS, *installed_backends()])


def installed_backends() -> dict[str, str]:
    return installed(GROUP)
