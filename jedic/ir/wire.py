"""Read and write ONNX files with the large weights kept out of protobuf.

Protobuf would copy them two or three times and refuses messages over 2 GB. Here each goes
straight between the file and its array; protobuf sees only the rest.
"""

from __future__ import annotations

import copy
import math
import mmap
from pathlib import Path
from typing import IO, Iterator, Mapping, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from jedic.arrays import Array
from jedic.errors import InputError
from jedic.files import inside, replacing
from jedic.overwriting import foreign, refuse_foreign
from jedic.text import require_file

LARGE_BYTES = 4096  # smaller tensors may be shapes, which tools expect to find inline
PRODUCER = "jedic"
SINGLE_FILE_BYTES = 2**31 - 2**26

# Field numbers in onnx.proto: ModelProto.graph, GraphProto.initializer, TensorProto.raw_data.
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_PLAIN_TYPES: dict[int, np.dtype[np.generic]] = {
    onnx.helper.np_dtype_to_tensor_dtype(np.dtype(code)): np.dtype(code)
    for code in ("f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "?")
}


def is_large(array: Array) -> bool:
    return array.nbytes >= LARGE_BYTES and array.dtype in _PLAIN_TYPES.values()


def read_model(path: Path) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """Return a model whose large initializers are empty, and their arrays by name."""
    require_file(path, "an ONNX model")
    weights: dict[str, Array] = {}
    model = _open_skeleton(path, weights)
    if not model.graph.output:
        raise InputError(
            f"{path} is not an ONNX model, or is cut short.", "Export or download it again."
        )
    _read_external_data(path, model, weights)
    return model, weights


def own_copy(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy of a model in memory, which must hold all of its weights."""
    if not model.graph.output:
        raise InputError("the ModelProto has no outputs.", "Fill it with onnx.load.")
    tensors = (tensor for scope in (model.graph, *model.functions) for tensor in _tensors(scope))
    if any(tensor.data_location == onnx.TensorProto.EXTERNAL for tensor in tensors):
        raise InputError(
            "the ModelProto was loaded without its external data.", "Give the file's path instead."
        )
    return copy.deepcopy(model)


def external_files(path: Path) -> list[Path]:
    """Return the files in which a model keeps its weights, without reading any of those."""
    model = _open_skeleton(path, None)
    tensors = (tensor for scope in (model.graph, *model.functions) for tensor in _tensors(scope))
    names = {x.value for tensor in tensors for x in tensor.external_data if x.key == "location"}
    return [file for name in sorted(names) if (file := inside(path.parent, name))]


def read_lean_model(path: Path) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """Return a model without its large initializers, and their arrays, for `write_model`."""
    model, weights = read_model(path)
    for index in reversed(range(len(model.graph.initializer))):
        if model.graph.initializer[index].name in weights:
            del model.graph.initializer[index]
    return model, weights


def write_model(path: Path, model: onnx.ModelProto, weights: Mapping[str, Array]) -> None:
    """Write a model together with the initializers that it lacks.

    A model too large for one file gets a second, `NAME.data`, beside it.
    """
    if not fits_one_file(model, weights):
        data = path.with_name(path.name + ".data")
        if data.exists() and not path.exists():
            raise foreign(data, f"the weights of {path.name}")
        model.graph.initializer.extend(_write_external_data(data, weights))
        weights = {}
    with replacing(path) as file:
        write_one_file(file, model, weights)


def refuse_foreign_model(path: Path) -> None:
    """Refuse to replace a file that does not open with ONNX's IR version and our producer name."""
    refuse_foreign(path, rb"(?s)\A\x08.\x12." + PRODUCER.encode(), "a model")


def fits_one_file(model: onnx.ModelProto, weights: Mapping[str, Array]) -> bool:
    return bool(
        sum(array.nbytes for array in weights.values()) + model.ByteSize() <= SINGLE_FILE_BYTES
    )


def write_one_file(file: IO[bytes], model: onnx.ModelProto, weights: Mapping[str, Array]) -> None:
    parts: list[bytes | Array] = [model.graph.SerializeToString()]
    for name, array in weights.items():
        head = _header(name, array).SerializeToString() + _key(_RAW_DATA, array.nbytes)
        parts += [_key(_INITIALIZER, len(head) + array.nbytes), head, array]
    size = sum(len(part) if isinstance(part, bytes) else part.nbytes for part in parts)

    shell = onnx.ModelProto()
    shell.CopyFrom(model)
    shell.ClearField("graph")
    file.write(shell.SerializeToString() + _key(_GRAPH, size))
    for part in parts:
        file.write(part if isinstance(part, bytes) else np.ascontiguousarray(part).data)


class _Field(NamedTuple):
    number: int
    start: int
    payload: int
    end: int


def _varint(data: mmap.mmap, position: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
    raise ValueError("a number is too long")


def _key(number: int, length: int) -> bytes:
    """Encode the start of a length-delimited field."""
    encoded = bytearray([number << 3 | _DELIMITED])
    while length >= 0x80:
        encoded.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*encoded, length])


def _fields(data: mmap.mmap, position: int, end: int) -> Iterator[_Field]:
    while position < end:
        key, payload = _varint(data, position)
        kind = key & 7
        if kind == _DELIMITED:
            length, payload = _varint(data, payload)
        elif kind == _VARINT:
            length = _varint(data, payload)[1] - payload
        elif kind in (_FIXED32, _FIXED64):
            length = 4 if kind == _FIXED32 else 8
        else:
            raise ValueError("unknown wire type")
        if payload + length > end or key >> 3 == 0:
            raise ValueError("a field overruns its message")
        yield _Field(key >> 3, position, payload, payload + length)
        position = payload + length


def _open_skeleton(path: Path, weights: dict[str, Array] | None) -> onnx.ModelProto:
    """A damaged file gives an empty model. Without `weights`, large initializers are skipped."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _read_skeleton(path, data, weights)
    except (DecodeError, IndexError, ValueError):
        return onnx.ModelProto()


def _read_skeleton(
    path: Path, data: mmap.mmap, weights: dict[str, Array] | None
) -> onnx.ModelProto:
    model = onnx.ModelProto()
    for field in _fields(data, 0, len(data)):
        if field.number != _GRAPH:
            model.MergeFromString(data[field.start : field.end])
            continue
        small = bytearray()
        for part in _fields(data, field.payload, field.end):
            if part.number != _INITIALIZER or part.end - part.payload <= LARGE_BYTES:
                small += data[part.start : part.end]
            elif weights is not None:
                _read_initializer(path, data, part, model.graph.initializer.add(), weights)
        model.graph.MergeFromString(bytes(small))
    return model


def _read_initializer(
    path: Path, data: mmap.mmap, field: _Field, tensor: onnx.TensorProto, weights: dict[str, Array]
) -> None:
    parts = list(_fields(data, field.payload, field.end))
    raw = next((part for part in parts if part.number == _RAW_DATA), None)
    tensor.MergeFromString(b"".join(data[p.start : p.end] for p in parts if p is not raw))
    if raw and tensor.data_type in _PLAIN_TYPES:
        weights[tensor.name] = _read_array(path, tensor, raw.payload, raw.end - raw.payload)
    elif raw:
        tensor.raw_data = data[raw.payload : raw.end]


def _read_array(path: Path, tensor: onnx.TensorProto, offset: int, available: int) -> Array:
    dtype, count = _PLAIN_TYPES[tensor.data_type], math.prod(tensor.dims)
    if not 0 <= count * dtype.itemsize <= available:
        raise InputError(
            f"{path} has {max(available, 0):,} bytes for tensor {tensor.name!r}, "
            f"which needs {count * dtype.itemsize:,}.",
            "The file is damaged or cut short: export or download it again.",
        )
    return np.fromfile(path, dtype, count, offset=offset).reshape(tuple(tensor.dims))


def _tensors(graph: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.TensorProto]:
    yield from getattr(graph, "initializer", ())
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.TENSOR:
                yield attribute.t
            elif attribute.type == onnx.AttributeProto.GRAPH:
                yield from _tensors(attribute.g)


def _read_external_data(path: Path, model: onnx.ModelProto, weights: dict[str, Array]) -> None:
    top_level = {tensor.name for tensor in model.graph.initializer}
    for scope in (model.graph, *model.functions):
        for tensor in _tensors(scope):
            if tensor.data_location != onnx.TensorProto.EXTERNAL:
                continue
            source, offset, length = _locate(path, tensor)
            if tensor.name in top_level and tensor.data_type in _PLAIN_TYPES:
                weights[tensor.name] = _read_array(source, tensor, offset, length)
            else:
                tensor.raw_data = np.fromfile(source, np.uint8, length, offset=offset).tobytes()
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")


def _locate(path: Path, tensor: onnx.TensorProto) -> tuple[Path, int, int]:
    """Return the file, offset and length of a tensor's external data."""
    entry = {item.key: item.value for item in tensor.external_data}
    source = inside(path.parent, entry.get("location", ""))
    offset, length = entry.get("offset", "0"), entry.get("length")
    if source is None or not offset.isdecimal() or not (length or "0").isdecimal():
        raise InputError(
            f"{path} keeps tensor {tensor.name!r} at {entry.get('location')!r}, "
            "which is not a place inside the model's folder.",
            "Save the model again with its external data beside it.",
        )
    require_file(source, f"the external data of {path.name}")
    available = source.stat().st_size - int(offset)
    return source, int(offset), min(available, int(length or available))


def _header(name: str, array: Array) -> onnx.TensorProto:
    data_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    return onnx.TensorProto(name=name, data_type=data_type, dims=array.shape)


def _write_external_data(path: Path, weights: Mapping[str, Array]) -> list[onnx.TensorProto]:
    tensors = []
    with replacing(path) as file:
        for name, array in weights.items():
            file.write(bytes(-file.tell() % mmap.PAGESIZE))  # lets ONNX Runtime map it
            tensor = _header(name, array)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            place = {"location": path.name, "offset": file.tell(), "length": array.nbytes}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            file.write(np.ascontiguousarray(array).data)
            tensors.append(tensor)
    return tensors
