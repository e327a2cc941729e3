"""Find the back end that serves a bundle's GPU and DLA stages."""

from __future__ import annotations

import shlex
from contextlib import suppress
from importlib import import_module
from typing import Any, Mapping

from jedic.errors import InputError, JedicError, choose, first_line
from jedic.runtime import entry_points
from jedic.runtime.manifest import Manifest
from jedic.runtime.programs import Loader, Unavailable
from jedic.runtime.tensorrt.engines import RtxLoader, TensorRTLoader

GROUP = "jedic.backends"
LOADERS: Mapping[str, type[Loader]] = {"tensorrt": TensorRTLoader, "tensorrt-rtx": RtxLoader}


def backend_name(manifest: Manifest, asked: str | None) -> str:
    """Return the back end that the user asks for now, or the bundle's, or the best one here."""
    if asked is not None:
        return asked
    if manifest.backend is not None:
        if ":" in manifest.backend:
            raise InputError(
                f"the bundle names the back end {manifest.backend!r}, which is code to import.",
                f"If you trust it, allow that with: --backend {shlex.quote(manifest.backend)}",
            )
        return manifest.backend
    if manifest.target.partition("@")[0] == "gpu":
        for name in (*LOADERS, *installed_backends()):
            with suppress(Unavailable):
                find_loader(name).check(manifest)
                return name
    return "tensorrt-rtx" if manifest.target == "rtx" else "tensorrt"


def find_loader(name: str, built_in: Mapping[str, type[Loader]] = LOADERS) -> Loader:
    """Return a built-in back end, an installed one, or the one at `module:Class`."""
    if name not in built_in and ":" not in name:
        installed = installed_backends()
        name = choose("back end", name, [*built_in, *installed])
        name = name if name in built_in else installed[name]
    kind = built_in[name] if name in built_in else _import(name)
    if not (isinstance(kind, type) and issubclass(kind, Loader)):
        raise InputError(f"{name} is not a back end.", "Name a subclass of jedic.backends.Backend.")
    return kind()


def installed_backends() -> dict[str, str]:
    return entry_points.installed(GROUP)


def _import(name: str) -> Any:
    module, _, attribute = name.partition(":")
    try:
        return getattr(import_module(module.strip()), attribute.strip())
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise InputError(
            f"cannot import the back end {name}: {first_line(error)}.",
            "Install it, or add its folder to PYTHONPATH.",
        ) from None
    except Exception as error:
        raise JedicError(f"the back end {name} failed on import: {first_line(error)}") from error
