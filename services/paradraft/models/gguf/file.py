"""The keys and tensors of a GGUF, in its own terms, from one file or several."""

import struct
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFReader, GGUFValueType, ReaderField

from paradraft.core.errors import UserError
from paradraft.core.files import Json
from paradraft.models.tensors import BLOCK_TYPES, Place

TYPES = ("F32", "F16", "BF16", *BLOCK_TYPES)


def read_gguf(parts: list[Path]) -> tuple[Json, dict[str, Place]]:
    contents = [_read_part(path) for path in parts]
    for number, (path, (keys, _)) in enumerate(zip(parts, contents, strict=True), 1):
        claim = keys.get("split.no", 0) + 1, keys.get("split.count") or 1
        if claim != (number, len(parts)):
            raise UserError(
                f"{path} says that it is part {claim[0]} of {claim[1]}, but its name does not."
            )
    keys, places = contents[0][0], {n: place for _, own in contents for n, place in own.items()}
    if (expected := keys.get("split.tensors.count", len(places))) != len(places):
        raise UserError(f"{parts[0]} should have {expected} tensors, and has {len(places)}.")
    for name, place in places.items():
        holds_token_ids = name == "d2t" and place.format == "I64"  # of a drafter
        if place.format not in TYPES and not holds_token_ids:
            raise UserError(
                f"{name} in {place.path} has the type {place.format}, which is not supported. "
                f"These are: {', '.join(TYPES)}."
            )
    return keys, places


def _read_part(path: Path) -> tuple[Json, dict[str, Place]]:
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise UserError(f"{path} is not a GGUF file. For safetensors, give their folder.")
        reader = _Reader(path)
        keys = {name: _value_of(field) for name, field in reader.fields.items()}
    except (EOFError, struct.error) as error:
        raise UserError(f"{path} is truncated. Download or copy it again.") from error
    except (OSError, ValueError, KeyError, RecursionError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error
    if reader.byte_order != "I":
        raise UserError(f"{path} is big-endian, which is not supported.")
    places, end = {}, reader.data_offset
    for tensor in sorted(reader.tensors, key=lambda tensor: tensor.data_offset):
        if tensor.data_offset < end:
            raise UserError(f"{path} is damaged: {tensor.name} overlaps what lies before it.")
        shape, end = tuple(tensor.shape[::-1].tolist()), tensor.data_offset + tensor.n_bytes
        places[tensor.name] = Place(tensor.tensor_type.name, shape, path, tensor.data_offset, end)
    return keys, places


def _value_of(field: ReaderField) -> Any:
    return field.parts[-1].tolist() if field.types[0] == GGUFValueType.ARRAY else field.contents()


class _Reader(GGUFReader):
    """The package reads past a file's end, and makes arrays of its own for every token and merge.

    For a large vocabulary, that takes many seconds and hundreds of megabytes in each process.
    """

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if offset + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise EOFError
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY or self.byte_order != "I":
            return super()._get_field_parts(orig_offs, raw_type)
        data, offset = self.data.data, orig_offs + 12
        kind, count = struct.unpack_from("<IQ", data, orig_offs)
        if kind != GGUFValueType.STRING:
            values = self._get(offset, self.gguf_scalar_to_np[GGUFValueType(kind)], count)
            return 12 + values.nbytes, [values], [0], [GGUFValueType.ARRAY]
        texts = []
        for _ in range(count):
            start = offset + 8
            offset = start + struct.unpack_from("<Q", data, offset)[0]
            if offset > len(data):
                raise EOFError
            texts.append(str(data[start:offset], "utf-8"))
        return offset - orig_offs, [np.array(texts, object)], [0], [GGUFValueType.ARRAY]
