"""Build a bundle's plans on first use. The compiler is imported only if that is needed."""

from __future__ import annotations

import logging
import shlex
from typing import Any

from jedic.bundle.reader import Bundle
from jedic.errors import JedicError
from jedic.runtime.loaders import cpu_backend
from jedic.runtime.loading import usable_loader, why_outdated

_log = logging.getLogger(__name__)


def ensure_built(bundle: Bundle, backend: str | None = None, **options: Any) -> Bundle:
    """Build the plans if this machine could run the bundle, but for them."""
    loader, _ = usable_loader(bundle.manifest, backend)
    if loader is None or not (reason := why_outdated(bundle.manifest, loader)):
        return bundle
    bundle.require_graphs(f"a build, as {reason.rstrip('.')},")
    _log.info("building the plans of %s first, as %s", bundle.path, reason)
    return build(bundle, backend=None if cpu_backend(backend) else backend, **options)


def build(bundle: Bundle, **options: Any) -> Bundle:
    """Do what `jedic.build` does, or say what an install without the compiler lacks for it."""
    try:
        from jedic.compiler.build import building
    except ModuleNotFoundError as error:
        raise JedicError(
            f"building plans needs the full install, and this one has no {error.name}.",
            "In jedic's source folder, run `pip install .`, and then: "
            f"jedic build {shlex.quote(str(bundle.path))}",
        ) from None
    return building.build(bundle, **options)
