"""Keep TensorRT's kernel timings between builds. They are most of a build's time."""

from __future__ import annotations

import hashlib
import logging
import os
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Iterator, Mapping

from jedic.errors import InputError
from jedic.files import cache_folder, write_bytes
from jedic.runtime.tensorrt.library import Library

_log = logging.getLogger(__name__)


@contextmanager
def timing_cache(
    library: Library, config: Any, given: Path | None, identity: Mapping[str, str]
) -> Iterator[None]:
    """Attach the user's cache, or this machine's, and save it after the build.

    A cache only saves time, so no trouble with one fails a build.
    """
    if not library.has_timing_cache:
        yield
        return
    machine = hashlib.sha256(repr(sorted(identity.items())).encode()).hexdigest()[:16]
    path = given or cache_folder("timing") / f"{machine}.cache"
    cache = _attach(library, config, _read(path))
    is_unreadable = path.exists() and not os.access(path, os.R_OK)
    may_replace = given is None or (cache is not None and not is_unreadable)
    if cache is None:
        cache = _attach(library, config, b"")
    if not may_replace:
        _log.warning("%s is no timing cache of this GPU and TensorRT, so it is left unused.", path)
    yield
    if cache is not None and may_replace:
        try:
            write_bytes(path, bytes(config.get_timing_cache().serialize()))
        except (InputError, OSError) as error:
            _log.warning("the timing cache was not saved: %s", error)


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""


def _attach(library: Library, config: Any, content: bytes) -> Any:
    """Return the attached cache, or None. For junk, TensorRT only warns and starts afresh."""
    with library.log.listening() as lines:
        cache = config.create_timing_cache(content)
        attached = cache is not None and config.set_timing_cache(cache, False)
    complained = any("cache" in line.text and line.severity != "INFO" for line in lines)
    return cache if attached and not (content and complained) else None
