"""Reads what a Paddle program declares, and checks its weights file, without importing Paddle."""

import json
import math
import struct
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from slipway.errors import SlipwayError
from slipway.wire import TensorSpec

WEIGHTS_SUFFIX = ".pdiparams"
_REMEDY = "Copy or export the model again."
# By their numbers in Paddle's framework.proto: PIR's name, Triton's name, and the size in bytes.
_TYPES = {
    0: ("bool", "BOOL", 1),
    1: ("i16", "INT16", 2),
    2: ("i32", "INT32", 4),
    3: ("i64", "INT64", 8),
    4: ("f16", "FP16", 2),
    5: ("f32", "FP32", 4),
    6: ("f64", "FP64", 8),
    20: ("ui8", "UINT8", 1),
    21: ("i8", "INT8", 1),
    22: ("bf16", "BF16", 2),
    23: ("c64", "COMPLEX64", 8),
    24: ("c128", "COMPLEX128", 16),
}
_PIR_TYPES = {f"0.t_{pir}": triton for pir, triton, _ in _TYPES.values()}
_DENSE_TENSOR = 7
_MALFORMED = (DecodeError, LookupError, TypeError, ValueError, struct.error)


@dataclass(frozen=True)
class Program:
    inputs: list[TensorSpec]
    # None if the program has no parameters.
    weights: Path | None


def read(file: Path) -> Program:
    """Read a .json or .pdmodel program. Fails unless its weights are beside it and whole."""
    try:
        parse = _parse_pir if file.suffix == ".json" else _parse_old
        inputs, parameters = parse(file.read_bytes())
        weights = file.with_suffix(WEIGHTS_SUFFIX)
        if parameters:
            _check_weights(weights, file, parameters)
    except OSError as error:
        raise SlipwayError(f"Cannot read {error.filename}: {error.strerror}.") from None
    except _MALFORMED as error:
        raise SlipwayError(
            f"{file} is truncated, corrupt or not a Paddle inference program "
            f"({type(error).__name__}: {error!s:.120}). {_REMEDY}"
        ) from None
    return Program(inputs, weights if parameters else None)


# Each parameter's number of elements, by name. The old format does not declare it reliably.
_Parameters = dict[str, int | None]


def _parse_pir(content: bytes) -> tuple[list[TensorSpec], _Parameters]:
    inputs = []
    parameters: _Parameters = {}
    for op in json.loads(content)["program"]["regions"][0]["blocks"][0]["ops"]:
        if op["#"] == "p":
            parameters[op["A"][3]] = math.prod(op["O"]["TT"]["D"][1])
        elif op["#"] in ("1.data", "1.feed"):
            name = {attribute["N"]: attribute["AT"] for attribute in op["A"]}["name"]["D"]
            datatype, dims = op["O"][0]["TT"]["D"][:2]
            inputs.append(TensorSpec(name, _PIR_TYPES[datatype["#"]], tuple(dims)))
    return inputs, parameters


def _parse_old(content: bytes) -> tuple[list[TensorSpec], _Parameters]:
    """The subscripts are field numbers of framework.proto."""
    block = _fields(_fields(content)[1][0])
    tensors = {}
    parameters: _Parameters = {}
    for variable in map(_fields, block[3]):
        name, kind = variable[1][0].decode(), _fields(variable[2][0])
        if kind[1] == [_DENSE_TENSOR]:
            tensors[name] = kind[3]
            if any(variable[3]):  # persistable
                parameters[name] = None
    by_column = {}
    for op in map(_fields, block[4]):
        if op[3] == [b"feed"]:
            name = _fields(op[2][0])[2][0].decode()
            column = {field[1][0]: field[3] for field in map(_fields, op[4])}[b"col"][0]
            code, dims = _describe(_fields(tensors[name][0])[1][0])
            by_column[column] = TensorSpec(name, _TYPES[code][1], dims)
    return [by_column[column] for column in sorted(by_column)], parameters


def _check_weights(weights: Path, program: Path, parameters: _Parameters) -> None:
    """Paddle loads a file that ends within its last tensor, and gives wrong answers."""
    if not weights.exists():
        raise SlipwayError(f"{weights} is missing. It holds the weights of {program.name}.")
    sizes, end = [], weights.stat().st_size
    with weights.open("rb") as stream:
        try:
            while stream.tell() < end:
                sizes.append(_skip_tensor(stream, end))
        except _MALFORMED:
            raise SlipwayError(
                f"{weights} is truncated or corrupt at tensor {len(sizes) + 1} of "
                f"{len(parameters)}. {_REMEDY}"
            ) from None
    if len(sizes) < len(parameters):
        raise SlipwayError(
            f"{weights} is truncated or another model's: it has {len(sizes)} tensors, and "
            f"{program.name} needs {len(parameters)}. {_REMEDY}"
        )
    # Paddle itself refuses a file with too many. Tensors are stored in the order of their names.
    if len(sizes) == len(parameters):
        for (name, needed), size in zip(sorted(parameters.items()), sizes, strict=True):
            if needed not in (None, size):
                raise SlipwayError(
                    f"{weights} is another model's: it has {size:,} values for {name}, and "
                    f"{program.name} needs {needed:,}. {_REMEDY}"
                )


def _skip_tensor(stream: BinaryIO, end: int) -> int:
    """Move past one tensor, and return its number of elements."""

    def number(layout: str) -> int:
        return int(struct.unpack(layout, stream.read(struct.calcsize(layout)))[0])

    def within_file(length: int) -> int:
        if not 0 <= length <= end - stream.tell():
            raise ValueError
        return length

    # A format version comes before both the sequence offsets and the description.
    for _ in range(within_file(number("<4xQ"))):
        stream.seek(within_file(number("<Q")), 1)
    code, dims = _describe(stream.read(within_file(number("<4xi"))))
    stream.seek(within_file(math.prod(dims) * _TYPES[code][2]), 1)
    return math.prod(dims)


def _describe(tensor_desc: bytes) -> tuple[int, tuple[int, ...]]:
    fields = _fields(tensor_desc)
    # Read without its schema, -1 comes as an unsigned number.
    return fields[1][0], tuple(size if size < 1 << 63 else -1 for size in fields[2])


def _fields(message: bytes) -> dict[int, list[Any]]:
    fields = defaultdict(list)
    for field in UnknownFieldSet(Empty.FromString(message)):
        fields[field.field_number].append(field.data)
    return fields
