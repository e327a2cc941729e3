"""Keep the results of analyses by the content that they came from, within a size limit."""

from __future__ import annotations

import hashlib
import io
import logging
import os
import platform
import sys
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, Callable, TypeVar

import msgspec
import numpy as np

from jedic.errors import InputError
from jedic.files import cache_folder, write_bytes
from jedic.limits import whole_number

T = TypeVar("T")

_LIMIT, _USUAL_MB = "JEDIC_CACHE_MB", 2000
_CHECKSUM = hashlib.sha256().digest_size

_log = logging.getLogger(__name__)


class AnalysisCache:
    """A file for each result. One that is damaged, or that another process drops, is a miss.

    `context` is whatever all of the results depend on, beside their own keys.
    """

    def __init__(self, *context: object) -> None:
        self._folder, self._context = cache_folder("analyses"), context
        self._limit = 10**6 * whole_number(_LIMIT, os.environ.get(_LIMIT) or _USUAL_MB, 0, 10**9)
        self._unwritten: dict[str, bytes] = {}

    def remember(self, key: object, kind: Any, analyse: Callable[[], T], *, keep: bool = True) -> T:
        """Return the stored result of this `kind`, or a new one. `keep` stores it on disk.

        Both pass through the same bytes, so nothing can tell which it was.
        """
        name = hashlib.sha256(_encode([_code(), self._context, key])).hexdigest()
        if (data := self._unwritten.get(name) or (keep and self._read(name))) is False:
            data = _encode(analyse())
            if not (keep and self._write(name, data)):
                self._unwritten[name] = data
        result: T = msgspec.msgpack.decode(data, type=kind, dec_hook=_to_array)
        return result

    def _read(self, name: str) -> Any:
        with suppress(OSError):
            stored = (self._folder / name).read_bytes() if self._limit else b""
            if stored[:_CHECKSUM] == _checksum(name, data := stored[_CHECKSUM:]):
                with suppress(OSError):
                    os.utime(self._folder / name)
                return data
        return False

    def _write(self, name: str, data: bytes) -> bool:
        if (size := _CHECKSUM + len(data)) > self._limit:
            return False
        try:
            write_bytes(self._folder / name, _checksum(name, data) + data)
        except (InputError, OSError):
            _log.info("cannot write to %s, so analyses are not cached.", self._folder)
            self._limit = 0
            return False
        self._drop_the_least_recent(name, self._limit - size)
        return True

    def _drop_the_least_recent(self, spared: str, room: int) -> None:
        entries = []
        for path in self._folder.glob("*"):
            with suppress(OSError):  # another process has just dropped it
                entries += [(path.stat(), path)] if path.name != spared else []
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
            if (room := room - status.st_size) < 0:
                with suppress(OSError):
                    path.unlink()


def _checksum(name: str, data: bytes) -> bytes:
    digest = hashlib.sha256(name.encode())
    digest.update(data)
    return digest.digest()


@lru_cache(maxsize=None)
def _code() -> list[object]:
    """Any change to jedic, or to a library that computes for it, may change a result."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    libraries = (sys.modules.get(name) for name in ("numpy", "onnxruntime", "cv2"))
    return [digest.digest(), platform.machine(), *(x and x.__version__ for x in libraries)]


def _encode(value: object) -> bytes:
    return msgspec.msgpack.encode(value, enc_hook=_from_array)


def _from_array(array: Any) -> Any:
    if isinstance(array, np.generic):
        return array.item()
    np.save(file := io.BytesIO(), array, allow_pickle=False)
    return file.getvalue()


def _to_array(kind: type, data: bytes) -> Any:
    return np.load(io.BytesIO(data))
