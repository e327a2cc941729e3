"""Read text files as people really save them."""

from __future__ import annotations

import codecs
from pathlib import Path

from jedic import limits
from jedic.errors import InputError, suggest

# UTF-32 comes first: its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def require_file(path: Path, what: str) -> None:
    """Refuse a file that is missing, or that is one of the usual results of a failed download."""
    if path.is_dir():
        raise InputError(f"{path} is a folder, not {what}.", "Give the path of the file itself.")
    try:
        with path.open("rb") as file:
            start = file.read(256).lstrip(codecs.BOM_UTF8).lstrip().lower()
    except FileNotFoundError:
        neighbours = [file.name for file in path.parent.glob("*")]
        raise InputError(
            f"{path} does not exist.", suggest(path.name, neighbours), f"Give the path of {what}."
        ) from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.", "Check the path.") from None
    if start.startswith((b"<!doctype html", b"<html", b"<head")):
        raise InputError(
            f"{path} is a web page (HTML), not {what}.",
            "Download the file itself; on GitHub, that is the Raw link.",
        )
    if start.startswith(b"version https://git-lfs"):
        raise InputError(
            f"{path} is a Git LFS pointer, not {what}.", "Fetch the real file with: git lfs pull"
        )


def read_text(path: Path, what: str) -> str:
    """Return a file's text with Unix line ends, whatever its encoding.

    `what` names the expected content for error messages, such as "a darknet cfg".
    """
    require_file(path, what)
    if path.stat().st_size > limits.TEXT_BYTES:
        raise InputError(f"{path} is too large to be {what}.", "Check the path.")
    text = _decode(path.read_bytes())
    if text is None or "\0" in text:
        raise InputError(f"{path} is a binary file, not {what}.", "Check the path.")
    text = text.replace("\ufeff", "").rstrip("\x1a")  # marks of joined files; DOS's end of file
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _decode(data: bytes) -> str | None:
    encodings = [encoding for mark, encoding in _MARKS if data.startswith(mark)][:1]
    if not encodings and b"\0" in data[:2]:
        encodings = ["utf-16-be" if data[0] == 0 else "utf-16-le"]
    for encoding in encodings or ["utf-8", "cp1252"]:
        try:
            return data.decode(encoding)
        except UnicodeDecodeError:
            continue
    return None
