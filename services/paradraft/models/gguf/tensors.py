"""A GGUF's tensors under Transformers' names, and with its order of rows."""

from collections.abc import Iterator, Mapping

import gguf
import numpy as np

from paradraft.core.errors import UserError
from paradraft.models.gguf.config import ROPE_DIVISORS
from paradraft.models.gguf.file import Place
from paradraft.models.spec import ModelSpec, model_shapes
from paradraft.models.tensors import BLOCK_TYPES, Stored

# llama.cpp rotates neighbours in these, and has moved the rows of queries and keys to suit.
_PAIRED_FAMILIES = ("llama", "smollm3")


class GgufTensors(Mapping[str, Stored]):
    """They must be just those that the keys imply, since any other might change the logits."""

    def __init__(
        self, places: Mapping[str, Place], spec: ModelSpec, family: str, owner: str
    ) -> None:
        self._paired_head_dim = spec.head_dim if family in _PAIRED_FAMILIES else None
        self._places: dict[str, Place] = {}
        unclaimed = dict(places)
        if len(spec.rope.divisors) == spec.head_dim // 2:
            del unclaimed[ROPE_DIVISORS]
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], spec.num_layers)
        for name, shape in model_shapes(spec).items():
            theirs = str(names.get_name(name, try_suffixes=(".weight", ".bias")))
            if not (place := unclaimed.pop(theirs, None)):
                raise UserError(f"{owner} lacks the tensor {theirs}.")
            if place.shape != shape or (len(shape) == 1 and place.format in BLOCK_TYPES):
                raise UserError(
                    f"{theirs} in {owner} is {place.format} of the shape {list(place.shape)}, "
                    f"but the file's keys imply {list(shape)}."
                )
            self._places[name] = place
        if unclaimed:
            raise UserError(f"{owner} has the tensor {min(unclaimed)}, which is not supported.")

    def __getitem__(self, name: str) -> Stored:
        stored, head_dim = self._places[name].read(), self._paired_head_dim
        if not (head_dim and (".q_proj." in name or ".k_proj." in name)):
            return stored
        shape = stored.shape[0] // head_dim, head_dim // 2, 2, -1
        pairs = np.frombuffer(stored.data, np.uint8).reshape(shape)
        return stored._replace(data=pairs.swapaxes(1, 2).flatten().data)

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)
