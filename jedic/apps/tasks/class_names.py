"""Class names: from a file, from an exporter's metadata, or COCO's."""

from __future__ import annotations

import ast
import os
import re
from pathlib import Path
from typing import Any, Mapping, Sequence

from jedic.errors import InputError
from jedic.files import StrPath
from jedic.text import read_text

# COCO numbers its 80 categories from 1 to 90.
COCO_IDS = [n for n in range(1, 91) if n not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
COCO_NAMES = [
    "person", "bicycle", "car", "motorcycle", "airplane", "bus", "train", "truck", "boat",
    "traffic light", "fire hydrant", "stop sign", "parking meter", "bench", "bird", "cat", "dog",
    "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe", "backpack", "umbrella",
    "handbag", "tie", "suitcase", "frisbee", "skis", "snowboard", "sports ball", "kite",
    "baseball bat", "baseball glove", "skateboard", "surfboard", "tennis racket", "bottle",
    "wine glass", "cup", "fork", "knife", "spoon", "bowl", "banana", "apple", "sandwich", "orange",
    "broccoli", "carrot", "hot dog", "pizza", "donut", "cake", "chair", "couch", "potted plant",
    "bed", "dining table", "toilet", "tv", "laptop", "mouse", "remote", "keyboard", "cell phone",
    "microwave", "oven", "toaster", "sink", "refrigerator", "book", "clock", "vase", "scissors",
    "teddy bear", "hair drier", "toothbrush",
]  # fmt: skip

YAML = (".yaml", ".yml")

_FORM = "Write them as names: [nut, bolt], or by number from 0."
_COMMENT = re.compile(r"^\s*#.*|\s#(?!\d).*")  # leaves "C#" and "key #2" alone


def read_lines(path: Path, what: str) -> list[tuple[int, str]]:
    """Return the numbered lines of a list, without comments, blank lines and stray spaces."""
    return _lines(read_text(path, what, warn_of_guess=True))


def read_names(names: StrPath | Sequence[str]) -> list[str]:
    """Return the names in a list, in a file with one on each line, or in a data.yaml."""
    if not isinstance(names, (str, os.PathLike)):
        return [str(name) for name in names]
    path = Path(names)
    text = read_text(path, "a list of class names", warn_of_guess=True)
    if path.suffix.lower() in (*YAML, ".json") or re.search(r"(?m)^names\s*:", text):
        found = _structured_names(path, text)
    else:
        found = [line for _, line in _lines(text)]
    if not found:
        raise InputError(f"{path} holds no class names.", "Write one name on each line.")
    return [" ".join(name.split()) for name in found]


def read_yaml(path: Path) -> dict[str, Any]:
    """Return a data.yaml's entries by their keys in lower case. Its numbers are left as text."""
    return _by_key(_load_yaml(path, read_text(path, "a data.yaml")))


def _lines(text: str) -> list[tuple[int, str]]:
    lines = (_COMMENT.sub("", line).strip() for line in text.split("\n"))
    return [(number, line) for number, line in enumerate(lines, 1) if line]


def _load_yaml(path: Path, text: str) -> Any:
    import yaml

    try:
        # This loader builds only lists, dicts and text, so a class named "no" or "007" stays that.
        return yaml.load(text.replace("\xa0", " ").expandtabs(2), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"cannot read {path}: {' '.join(str(error).split())}.", _FORM) from None


def _by_key(document: Any) -> dict[str, Any]:
    return {key.lower(): x for key, x in document.items()} if isinstance(document, dict) else {}


def _structured_names(path: Path, text: str) -> list[str]:
    keys = _by_key(document := _load_yaml(path, text))
    found = labels_in(keys) or _in_order(keys.get("names", document))
    if not found or not all(isinstance(name, str) and name for name in found):
        raise InputError(f"{path} has no list of names.", _FORM)
    if keys.get("nc", str(len(found))) != str(len(found)):
        raise InputError(
            f"{path} has {len(found)} names, but says nc: {keys['nc']}.", "Make them agree."
        )
    return found


def _in_order(names: object) -> list[Any]:
    """Return a list as it is, a dict's values by their keys from 0, and nothing for the rest."""
    if isinstance(names, dict):
        by_index = {str(index).strip(): name for index, name in names.items()}
        names = [by_index.get(str(index)) for index in range(len(names))]
    return names if isinstance(names, list) and None not in names else []


def labels_in(configuration: Mapping[str, Any]) -> list[str]:
    """Return the names in Hugging Face's or timm's config.json."""
    names = _in_order(configuration.get("id2label") or configuration.get("label_names"))
    described = configuration.get("label_descriptions")  # timm's names may be only WordNet's ids
    described = described if isinstance(described, dict) else {}
    return [str(described.get(str(name), name)) for name in names]


def exported_names(text: str) -> list[str]:
    """Return the names that an exporter left in ONNX metadata, as a Python dict or list."""
    try:
        return [str(name) for name in _in_order(ast.literal_eval(text))]
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return []


def coco_names(classes: int, names: Sequence[str] = tuple(COCO_NAMES)) -> list[str]:
    """Return COCO's names for 80 classes, or for 91 that are numbered by COCO's ids."""
    by_id = dict(zip(COCO_IDS, names))
    return {80: list(names), 91: [by_id.get(n, "unused") for n in range(91)]}.get(classes, [])
