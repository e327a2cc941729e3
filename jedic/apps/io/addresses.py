"""Tell cameras, URLs and GStreamer pipelines from files, and name them without their secrets."""

from __future__ import annotations

import ipaddress
import re
from collections import Counter
from pathlib import Path
from typing import Callable, Mapping
from urllib.parse import SplitResult, urlsplit

from jedic.errors import InputError

_CAMERA = re.compile(r"(?:camera:|/dev/video)?([0-9]{1,4})")
_CSI = re.compile(r"csi:([0-9]{1,4})")
_SCHEME = r"[a-zA-Z][a-zA-Z0-9+]*://"
_URL_IN_PIPELINE = (
    rf"""(?<="){_SCHEME}(?:\\.|[^"\\])*|(?<='){_SCHEME}[^']*|{_SCHEME}(?:\\.|(?!!\s)\S)+"""
)
_MISTYPED_URL = re.compile(r"(?i)\W*(?:rtsps?|rtmps?|https?)(?::|//)|[^/]+:.+@")
_QUOTED = r""""(?:\\.|[^"\\])*"?|'(?:\\.|[^'\\])*'?"""
_SECRET_KEY = r"(?i)((?:pw|pwd|pas|pass\w*|secret|token|auth\w*|key|headers|cookies)\s*=\s*)"
# Any other parameter of a URL may be a token.
_HARMLESS = re.compile(r"(?i)(?:cam|camera|ch|chn?|channel|profile|stream|subtype)=[\w.]{1,12}")


def is_live(text: str) -> bool:
    """Say whether `text` is a camera, a URL or a GStreamer pipeline rather than a file."""
    if text.startswith("/dev/video") or is_url(text):
        return True
    is_device = _CAMERA.fullmatch(text) or _CSI.fullmatch(text)
    return bool(is_device or is_pipeline(text)) and not Path(text[:255]).exists()


def is_url(text: str) -> bool:
    return bool(re.match(f"{_SCHEME}.", text))


def is_pipeline(text: str) -> bool:
    return not is_url(text) and bool(re.search(r" ! |!\s*appsink", text))


def camera_number(text: str) -> int | None:
    return int(camera[1]) if (camera := _CAMERA.fullmatch(text)) else None


def csi_number(text: str) -> int | None:
    return int(sensor[1]) if (sensor := _CSI.fullmatch(text)) else None


def refuse_mistyped_url(text: str) -> None:
    """The error for a missing file would print its password."""
    if _MISTYPED_URL.match(text) and not Path(text[:255]).exists():
        raise InputError(
            "an input is no file, and no well-formed URL. It may hold a password, so is not shown.",
            "Write it like rtsp://user:password@host/path",
        )


def public_names(addresses: Mapping[int, str]) -> dict[int, str]:
    """Name each source. Those that would look alike end in their place among the inputs."""
    names = {index: public_name(address) for index, address in addresses.items()}
    uses = Counter(names.values())
    return {index: x if uses[x] == 1 else f"{x}#{index}" for index, x in names.items()}


def public_name(address: str) -> str:
    if (number := camera_number(address)) is not None:
        return f"camera{number}"
    if (number := csi_number(address)) is not None:
        return f"csi{number}"
    name = _for_each_url(_public_url, address)
    if is_url(address):
        return name
    name = re.sub(r"""(?<=[="'])[^\s="'/:]+:[^\s/]*@""", "", name)  # as in proxy=user:password@host
    return re.sub(rf"{_SECRET_KEY}(?:\(\w+\))?(?:{_QUOTED}|\\.|\S)+", r"\1***", name)


def connectable(address: str) -> str:
    """Spell each URL so that every library finds the same host in it."""
    return _for_each_url(_connectable_url, address)


def _for_each_url(change: Callable[[str], str], address: str) -> str:
    if is_url(address):
        return change(address)
    return re.sub(_URL_IN_PIPELINE, lambda url: change(url[0]), address)


def _connectable_url(url: str) -> str:
    """GStreamer ends a password at its first @, and FFmpeg knows schemes only in lower case."""
    parts = _split(url)
    rest = url.partition("://")[2].replace("@", "%40", max(parts.netloc.count("@") - 1, 0))
    return f"{parts.scheme}://{rest}"


def _public_url(url: str) -> str:
    parts = _split(url)
    path, *parameters = re.split(r"[?&;]", f"{parts.path}?{parts.query}")
    path = re.sub(rf"{_SECRET_KEY}.*", r"\1***", path)
    query = "&".join(filter(_HARMLESS.fullmatch, parameters))
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}{'?' * bool(query)}{query}"


def _split(url: str) -> SplitResult:
    """Refuse a URL in which the start of a password might be taken for the host and port."""
    try:
        # Python would take a password's bracket for that of an IPv6 address.
        parts = urlsplit(re.sub(r"[][](?=[^/?#]*@)", "_", url))
        _ = parts.port  # which must be a number
        query = re.sub(r"=[^&]*", "", parts.query) if parts.path else parts.query
        may_be_password = ":" in parts.netloc and "@" in parts.path + query + parts.fragment
        if may_be_password or re.match(r"/[^/]*:.*@", parts.path):  # as in DOMAIN/user:password@
            ipaddress.ip_address("::1" if parts.hostname == "localhost" else parts.hostname or "")
    except ValueError:
        raise InputError(
            "it is not clear where the host of a URL begins and ends. It may hold a password, so "
            "is not shown.",
            "Write it like rtsp://user:password@host:554/path.",
            "In a password write / as %2F, ? as %3F and # as %23; in a path write @ as %40.",
        ) from None
    return parts
