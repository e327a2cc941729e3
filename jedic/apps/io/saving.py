"""Write results as they come: COCO JSON, JSON Lines and NumPy files."""

from __future__ import annotations

import logging
import mmap
import os
import re
import shutil
import zipfile
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import msgspec
import numpy as np

from jedic.apps.evaluation.categories import category_ids
from jedic.apps.evaluation.coco import CocoScorer
from jedic.apps.io.frame import Frame
from jedic.apps.io.listing import TENSORS, suffix
from jedic.apps.io.writer import Writer
from jedic.apps.pixels import Image
from jedic.apps.results import Detections, Result
from jedic.apps.tasks.application import Application
from jedic.arrays import Array
from jedic.errors import InputError, JedicError
from jedic.files import cannot_write, create_file, refuse_folder, replacing
from jedic.overwriting import bears, claim_name, refuse_foreign

_SEEDED = {"seeded_weights": True}
_LINES = (".jsonl", ".ndjson")
_RECORD = b'{"image_id":'
_OUR_JSON = (
    rb'\A\[\n(\]\n|\{"image_id":[^ ,]+,"category_id":.*)?(\Z|\n)|'
    rb'\A(\[\n)?\{"image_id":[^ ,]+,"file_name":"(\\.|[^"\\])*","(frame|source|width|outputs)":'
)
_LIVE_RECORD = rb'"source":[0-9]+,"time":[0-9]'
# NumPy's format has no place for a comment. Its header may be padded, and NumPy pads it less.
_NPY_START = b"\x93NUMPY\x01\x00\x76\x02"
_NPY_HEADER_BYTES = 0x0276
_NPZ_COMMENT = b"Results of jedic run"

_log = logging.getLogger(__name__)


def open_results(
    path: Path,
    app: Application,
    *,
    seeded: bool = False,
    scorer: Writer | None = None,
    append: bool = False,
) -> Writer:
    """Return the writer that the file's suffix asks for. A COCO scorer lends it its ids."""
    refuse_folder(path)
    if append and suffix(path) not in _LINES:
        raise InputError(f"cannot append to {path}.", "Write JSON Lines: -r results.jsonl")
    if suffix(path) in TENSORS:
        return NumpyWriter(path, app, seeded)
    if suffix(path) not in ("", ".json", *_LINES):
        _log.info("%s will hold JSON, whatever its suffix says.", path)
    return JsonWriter(path, app, seeded, scorer if isinstance(scorer, CocoScorer) else None, append)


def descriptor_of(path: Path) -> int | None:
    """Return the open file that a path stands for, such as 1 for standard output."""
    if number := re.fullmatch(r"/(?:dev|proc/self)/fd/([0-9]{1,9})", str(path)):
        return int(number[1])
    return 1 if str(path) in ("-", "/dev/stdout") else None


class JsonWriter(Writer):
    """A JSON array, or JSON Lines. The file is valid after every frame, whatever ends the run.

    An array of detections is in COCO's format; otherwise there is one object for each frame.
    """

    def __init__(
        self, path: Path, app: Application, seeded: bool, scorer: CocoScorer | None, append: bool
    ) -> None:
        self._path, self._app, self._scorer, self._appends = path, app, scorer, append
        self._marks = _SEEDED if seeded else {}
        self._is_lines = suffix(path) in _LINES
        self._categories = scorer.categories if scorer and not self._is_lines else category_ids(app)
        self._encoder = msgspec.json.Encoder(enc_hook=_plain)
        self._separator, self._ending = (b"", b"") if self._is_lines else (b"\n", b"\n]\n")
        self._file: IO[bytes] | None = None
        self._is_stream = True

    def prepare(self, frame: Frame, image: Image | None, result: Any) -> bytes:
        image_id = self._scorer.image_id(frame) if self._scorer else frame.id
        origin = {
            "file_name": frame.name,
            **({} if frame.number is None else {"frame": frame.number}),
            **({} if frame.timestamp is None else {"timestamp": round(frame.timestamp, 4)}),
            **({"source": frame.source} if self._is_lines or frame.time else {}),
            **({} if frame.time is None else {"time": round(frame.time, 4)}),
        }
        if isinstance(result, Detections) and not self._is_lines:
            # COCO's four keys are enough where the id is the file's name.
            is_named = Path(frame.name).stem.lstrip("0") == str(image_id) and frame.number is None
            extra = {**({} if is_named else origin), **self._marks}
            found = result.to_coco(self._categories)
            records = [{"image_id": image_id, **each, **extra} for each in found]
        else:
            size = {"width": image.width, "height": image.height} if image else {}
            records = [
                {"image_id": image_id, **origin, **size, **self._fields(result), **self._marks}
            ]
        lines = self._encoder.encode_lines(records)
        return lines if self._is_lines else lines[:-1].replace(b"\n", b",\n")

    def write(self, prepared: bytes) -> None:
        if self._file is None:  # only now, so that a run that cannot start spoils nothing
            self._file = self._open()
            self._append(self._file, b"" if self._is_lines else b"[")
        if prepared:
            self._append(self._file, self._separator + prepared)
            self._separator = b"" if self._is_lines else b",\n"

    def write_empty(self) -> None:
        self.write(b"")

    def close(self) -> None:
        if self._file is not None:
            with self._file:
                if self._is_stream:
                    self._file.write(self._ending)

    def _open(self) -> IO[bytes]:
        if (descriptor := descriptor_of(self._path)) is not None:
            # It is never reopened or rewound, as it may be appended to.
            return os.fdopen(os.dup(descriptor), "wb", buffering=0)
        if self._appends and self._path.is_file():
            self._is_stream = False
            return _open_after_last_line(self._path)
        refuse_foreign(self._path, _OUR_JSON, "a file of results")
        if bears(self._path, _LIVE_RECORD):  # a camera's cannot be made again
            place = self._path.resolve()
            place.replace(kept := claim_name(place))
            _log.info("the earlier run's results are now in %s.", kept)
        file = create_file(self._path)
        self._is_stream = not file.seekable()
        return file

    def _append(self, file: IO[bytes], text: bytes) -> None:
        """Write `text` and the ending, which the next text will overwrite."""
        if self._is_stream:
            _write_all(file, text)
            return
        start = file.seek(0, os.SEEK_END) if self._is_lines else file.tell()
        try:
            _write_all(file, text + self._ending)
        except OSError:  # the disk is full: go back to the frame before
            with suppress(OSError):
                file.seek(start)
                file.write(self._ending)
                file.truncate()
            raise
        file.seek(start + len(text))

    def _fields(self, result: Any) -> dict[str, Any]:
        if isinstance(result, Result):
            return result.to_json(self._app.names)
        return {"result" if self._app.takes_images else "outputs": result}


class NumpyWriter(Writer):
    """Each output, with the frames joined along its first axis. They wait on disk until the end.

    An output whose shape depends on the data is stored for each frame, as NAME/0, NAME/1 and so on.
    """

    def __init__(self, path: Path, app: Application, seeded: bool) -> None:
        outputs = app.model.outputs
        if app.takes_images:
            raise InputError(
                f"{path} cannot hold the results of an image application.",
                "Write .json or .jsonl, or draw them with --draw.",
            )
        self._varying = {tensor.name for tensor in outputs if tensor.static_shape is None}
        if suffix(path) == ".npy" and (len(outputs) > 1 or self._varying):
            raise InputError(
                f"{path} can hold only one output, of a fixed shape.",
                app.model.describe(),
                "Write an .npz file.",
            )
        ours = b"\\A" + re.escape(_NPY_START) if suffix(path) == ".npy" else _NPZ_COMMENT + b"\\Z"
        refuse_foreign(path, ours, "a file of results")
        self._path, self._seeded = path, seeded
        self._spools = {tensor.name: TemporaryFile() for tensor in outputs}  # noqa: SIM115
        self._last: dict[str, Array] = {}
        self._frames = 0

    def write(self, prepared: dict[str, Array]) -> None:
        for name, array in prepared.items():
            if name in self._varying:
                np.save(self._spools[name], array)
            else:
                self._spools[name].write(array.tobytes())
        self._last = prepared
        self._frames += 1

    def close(self) -> None:
        try:
            if self._frames:
                with replacing(self._path) as file:
                    self._save(file)
        finally:
            for spool in self._spools.values():
                spool.close()

    def _save(self, file: IO[bytes]) -> None:
        if suffix(self._path) == ".npy":
            self._join(next(iter(self._spools)), file)
            return
        with zipfile.ZipFile(file, "w") as archive:
            archive.comment = _NPZ_COMMENT
            for name, spool in self._spools.items():
                spool.seek(0)
                key = _member(name)
                if name not in self._varying:
                    with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                        self._join(name, member)
                    continue
                for frame in range(self._frames):
                    with archive.open(f"{key}/{frame}.npy", "w", force_zip64=True) as member:
                        np.save(member, np.load(spool))
            for name, value in _SEEDED.items() if self._seeded else ():
                with archive.open(f"{name}.npy", "w") as member:
                    np.save(member, value)

    def _join(self, name: str, file: IO[bytes]) -> None:
        one, spool = self._last[name], self._spools[name]
        rows, *rest = one.shape or (1,)
        header = {
            "descr": one.dtype.str,
            "fortran_order": False,
            "shape": (rows * self._frames, *rest),
        }
        file.write(_NPY_START + repr(header).ljust(_NPY_HEADER_BYTES - 1).encode() + b"\n")
        spool.truncate(one.nbytes * self._frames)  # Ctrl-C may have left part of one more frame
        spool.seek(0)
        shutil.copyfileobj(spool, file)


def _open_after_last_line(path: Path) -> IO[bytes]:
    """A power cut may have left half a line, which would spoil the next one too."""
    try:
        file = path.open("a+b", buffering=0)
    except OSError as error:
        raise cannot_write(path, error) from None
    if size := file.seek(0, os.SEEK_END):
        with mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ) as content:
            last = content[content.rfind(b"\n") + 1 :]
        if last and _is_half_record(last):
            _log.warning("%s ended in half a line, which is removed.", path)
            file.truncate(size - len(last))
        elif last:
            file.write(b"\n")
    return file


def _is_half_record(line: bytes) -> bool:
    """Blocks that never reached the disk read as zeros."""
    try:
        msgspec.json.decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return _RECORD.startswith(line.strip(b"\0")[: len(_RECORD)])
    return False


def _member(name: str) -> str:
    """Escape what would lead out of the folder that an archive is unpacked in."""
    member = re.sub(r"\.\.(?![^/\\])", "%2E%2E", name)
    if member != name:
        _log.warning("the output %r is saved as %r.", name, member)
    return member


def _write_all(file: IO[bytes], data: bytes) -> None:
    while data:
        data = data[file.write(data) :]


def _plain(value: object) -> Any:
    if isinstance(value, (np.ndarray, np.generic)):
        return value.tolist()
    raise JedicError(
        f"the application's result holds a {type(value).__name__}, which JSON cannot.",
        "Return numbers, text, arrays, lists and dicts from postprocess.",
    )
