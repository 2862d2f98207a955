"""Tensors as files hold them, and a fingerprint of a model's. Neither needs torch."""

import mmap
import re
from collections.abc import Iterator, Mapping
from hashlib import sha256
from itertools import product
from pathlib import Path
from typing import NamedTuple

from paradraft.core.errors import UserError

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_STREAM_NORMS = re.compile(r"model\.(layers\.\d+\.\w+_layer)?norm\.weight")
# How numpy reads each format. For the first three, which it lacks, that gives only their bits.
_NUMPY_TYPES = {
    **{"BF16": "u2", "F8_E4M3": "u1", "F8_E5M2": "u1", "F16": "f2", "F32": "f4", "F64": "f8"},
    **{"I8": "i1", "I16": "i2", "I32": "i4", "I64": "i8", "U8": "u1", "U32": "u4", "BOOL": "?"},
}


class BlockSize(NamedTuple):
    num_weights: int
    num_bytes: int


# The quantised types of GGUF that the kernels run.
BLOCK_TYPES = {
    "Q8_0": BlockSize(32, 34),
    "Q6_K": BlockSize(256, 210),
    "Q5_K": BlockSize(256, 176),
    "Q5_1": BlockSize(32, 24),
    "Q5_0": BlockSize(32, 22),
    "Q4_K": BlockSize(256, 144),
    "Q4_1": BlockSize(32, 20),
    "Q4_0": BlockSize(32, 18),
    "IQ4_NL": BlockSize(32, 18),
    "IQ4_XS": BlockSize(256, 136),
}


class Stored(NamedTuple):
    """A tensor as its file holds it."""

    format: str  # such as BF16
    shape: tuple[int, ...]
    data: memoryview


class Place(NamedTuple):
    """Of a tensor in a file."""

    format: str
    shape: tuple[int, ...]
    path: Path
    start: int
    end: int

    def read(self) -> Stored:
        """It is mapped by itself, so that it leaves memory as soon as it is dropped."""
        page = self.start - self.start % mmap.ALLOCATIONGRANULARITY
        with self.path.open("rb") as file:
            pages = mmap.mmap(file.fileno(), self.end - page, access=mmap.ACCESS_COPY, offset=page)
        return Stored(self.format, self.shape, memoryview(pages)[self.start - page :])


class PlacedTensors(Mapping[str, Stored]):
    def __init__(self, places: dict[str, Place]) -> None:
        self.places = places

    def __getitem__(self, name: str) -> Stored:
        return self.places[name].read()

    def __contains__(self, name: object) -> bool:
        return name in self.places

    def __iter__(self) -> Iterator[str]:
        return iter(self.places)

    def __len__(self) -> int:
        return len(self.places)


class Fingerprint(NamedTuple):
    """Hashes of samples of a model's weights. Stored files hold them, so neither may change."""

    embedding: str
    layers: str  # tells a fine-tune from its base, with which it may share the embedding

    def fits(self, embedding: str | None, layers: str | None) -> bool:
        """A part that was not recorded fits any."""
        return (embedding or self.embedding, layers or self.layers) == self


def take_fingerprint(tensors: Mapping[str, Stored], num_layers: int) -> Fingerprint:
    if not (table := tensors.get(EMBEDDING) or tensors.get(HEAD)):
        raise UserError(f"The model lacks the tensor {EMBEDDING}.")
    of_table = sha256(_sample(table, slice(None, None, max(1, table.shape[0] // 64))))
    of_layers = sha256()
    for layer, name in product((num_layers // 2, num_layers - 1), sorted(tensors)):
        if name.startswith(f"model.layers.{layer}.") and name.endswith((".weight", ".bias")):
            of_layers.update(_sample(tensors[name], slice(8)))
    return Fingerprint(of_table.hexdigest()[:16], of_layers.hexdigest()[:16])


def fingerprint_norms(tensors: Mapping[str, Stored], gain_offset: float) -> str:
    """No quantisation rounds their gains, so a model shares this with its rounded copies."""
    import numpy as np

    of_gains = sha256()
    for name in sorted(filter(_STREAM_NORMS.fullmatch, tensors)):
        gains = np.frombuffer(_sample(tensors[name], slice(None)), "f4")
        of_gains.update((gains + gain_offset if gain_offset else gains).tobytes())
    return of_gains.hexdigest()[:16]


def _sample(stored: Stored, rows: slice) -> bytes:
    """Those rows in fp32, or as they are if they are blocks."""
    import numpy as np  # which a gateway seldom needs

    if stored.format in BLOCK_TYPES:
        return np.frombuffer(stored.data, "u1").reshape(stored.shape[0], -1)[rows].tobytes()
    if stored.format not in _NUMPY_TYPES:
        raise UserError(f"Tensors of the type {stored.format} are not supported.")
    values = np.frombuffer(stored.data, _NUMPY_TYPES[stored.format]).reshape(stored.shape)[rows]
    if stored.format == "BF16":
        values = (values.astype("u4") << 16).view("f4")
    elif stored.format == "F8_E5M2":
        values = (values.astype("u2") << 8).view("f2")
    elif stored.format == "F8_E4M3":  # in an fp16's places, its exponent is 8 too small
        bits = values.astype("u2")
        values = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).view("f2") * 256
    return values.astype("f4").tobytes()
