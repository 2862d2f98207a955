"""The backend on the C kernels. C trusts its pointers, so shapes and blocks are checked here."""

import ctypes
import weakref
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from paradraft.nn import c_library
from paradraft.nn.backend import BLOCK_SIZE, Decoder, RowFunction, Span
from paradraft.nn.c_weights import Arena
from paradraft.nn.config import AttentionMask, DecoderConfig
from paradraft.nn.weights import LayerWeights, Projection
from paradraft.sampling import Draw

_WIDEST_PANEL = 32


class CBackend:
    device = torch.device("cpu")
    dtype = torch.float32
    is_bit_exact = True

    def __init__(self, instruction_set: str, num_threads: int) -> None:
        library = c_library.load_library()
        assert library is not None
        self.name = instruction_set
        self.kernels: c_library.Kernels = library.find_kernels(instruction_set.encode()).contents
        self.arena = Arena(self.kernels.lanes)
        self.pool: int = library.pool_create(num_threads)
        if not self.pool:
            raise OSError(f"Cannot start {num_threads} threads.")
        self._library = library
        # At exit a daemon thread may still be inside a kernel.
        weakref.finalize(self, library.pool_destroy, self.pool).atexit = False

    def linear(self, projection: Projection) -> RowFunction:
        matrix = self.arena.matrix(projection)
        num_outputs, num_inputs = projection.weight.shape

        def multiply(rows: Tensor) -> Tensor:
            num_rows = rows.shape[0]
            output = torch.empty(num_rows, num_outputs)
            source = _address(rows, num_rows, num_inputs)
            self.kernels.linear(self.pool, matrix, source, output.data_ptr(), num_rows)
            return output

        return multiply

    def rms_norm(self, gain: Tensor, epsilon: float) -> RowFunction:
        gains, width = self.arena.floats(gain), len(gain)

        def normalize(rows: Tensor) -> Tensor:
            num_rows = rows.shape[0]
            output = torch.empty(num_rows, width)
            source, target = _address(rows, num_rows, width), output.data_ptr()
            self.kernels.rms_norm(self.pool, source, gains, target, num_rows, width, epsilon)
            return output

        return normalize

    def decoder(
        self, config: DecoderConfig, layers: Iterable[LayerWeights], num_blocks: int
    ) -> Decoder:
        return CDecoder(self, config, layers, num_blocks)

    def bytes_per_block(self, config: DecoderConfig) -> int:
        floats_per_token = 2 * config.num_layers * config.num_kv_heads * _padded_head_dim(config)
        return BLOCK_SIZE * floats_per_token * self.dtype.itemsize

    def indices(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values)

    def sample(
        self, logits: Tensor, draws: Sequence[Draw], token_ids: Tensor | None = None
    ) -> Tensor:
        num_rows, width = len(draws), logits.shape[1]
        columns = (ctypes.c_int32 * num_rows)()
        status = self.kernels.sample(
            self.pool,
            _address(logits, num_rows, width),
            num_rows,
            width,
            None if token_ids is None else _address(token_ids, width, dtype=torch.int32),
            _describe_draws(draws),
            columns,
        )
        _check_memory(status)
        return torch.frombuffer(columns, dtype=torch.int32)

    def probabilities(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        shape = len(draws), logits.shape[1]
        source, output = _address(logits, *shape), torch.empty(shape)
        status = self.kernels.probabilities(
            self.pool, source, *shape, _describe_draws(draws), output.data_ptr()
        )
        _check_memory(status)
        return output

    @contextmanager
    def working(self) -> Iterator[None]:
        self._library.pool_wake(self.pool)
        try:
            yield
        finally:
            self._library.pool_rest(self.pool)


class CDecoder:
    def __init__(
        self,
        backend: CBackend,
        config: DecoderConfig,
        layers: Iterable[LayerWeights],
        num_blocks: int,
    ) -> None:
        self._backend = backend
        self._hidden_size = config.hidden_size
        self._num_blocks = num_blocks
        described = [
            _describe_layer(backend.arena, weights, mask)
            for weights, mask in zip(layers, config.masks, strict=True)
        ]
        self._first_width = described[0].qkv.num_inputs
        # Allocated last, so that the weights lie in one run of memory.
        cache = backend.arena.allocate(num_blocks * backend.bytes_per_block(config))
        for layer, share in zip(described, cache.chunk(config.num_layers), strict=True):
            layer.cache = share.data_ptr()
        self._decoder = c_library.Decoder(
            layers=(c_library.Layer * config.num_layers)(*described),
            inverse_frequencies=backend.arena.floats(config.rope.inverse_frequencies),
            num_layers=config.num_layers,
            hidden_size=config.hidden_size,
            intermediate_size=config.intermediate_size,
            num_heads=config.num_heads,
            num_kv_heads=config.num_kv_heads,
            head_dim=config.head_dim,
            padded_head_dim=_padded_head_dim(config),
            norm_epsilon=config.norm_epsilon,
            rope_magnitude=config.rope.magnitude,
        )

    def forward(
        self,
        hidden: Tensor,
        spans: Sequence[Span],
        tap_layers: Sequence[int] = (),
        first_input: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        batch, num_taps = self._describe_batch(spans), len(tap_layers)
        taps = torch.empty(batch.num_rows, num_taps, self._hidden_size)
        source = hidden if first_input is None else first_input
        source_address = _address(source, batch.num_rows, self._first_width)
        status = self._backend.kernels.forward(
            self._backend.pool,
            self._decoder,
            batch,
            _address(hidden, batch.num_rows, self._hidden_size),
            None if first_input is None else source_address,
            array("i", tap_layers).tobytes(),
            num_taps,
            taps.data_ptr(),
        )
        _check_memory(status)
        return hidden, taps

    def store_context(self, context: Tensor, spans: Sequence[Span]) -> None:
        backend, batch = self._backend, self._describe_batch(spans)
        rows = _address(context, batch.num_rows, self._first_width)
        _check_memory(backend.kernels.store_context(backend.pool, self._decoder, batch, rows))

    def _describe_batch(self, spans: Sequence[Span]) -> c_library.Batch:
        fields, blocks, num_rows = array("i"), array("i"), 0
        for span in spans:
            if not 0 <= span.start < span.start + span.num_rows <= len(span.blocks) * BLOCK_SIZE:
                raise ValueError(f"{span} does not fit its blocks")
            fields.extend((span.num_rows, span.start, span.position, len(blocks)))
            blocks.extend(span.blocks)
            num_rows += span.num_rows
        if min(blocks) < 0 or max(blocks) >= self._num_blocks:
            raise ValueError(f"a block lies outside the cache of {self._num_blocks}")
        return c_library.Batch(fields.tobytes(), blocks.tobytes(), len(spans), num_rows)


def _describe_layer(arena: Arena, weights: LayerWeights, mask: AttentionMask) -> c_library.Layer:
    return c_library.Layer(
        attention_norm=arena.floats(weights.attention_norm),
        query_norm=arena.floats(weights.query_norm),
        key_norm=arena.floats(weights.key_norm),
        mlp_norm=arena.floats(weights.mlp_norm),
        qkv=arena.matrix(weights.qkv),
        output=arena.matrix(weights.output),
        gate_up=arena.gated_matrix(weights.gate, weights.up),
        down=arena.matrix(weights.down),
        window=mask.window or 0,
        causal=mask.causal,
    )


def _describe_draws(draws: Sequence[Draw]) -> ctypes.Array[c_library.Draw]:
    return (c_library.Draw * len(draws))(*(c_library.Draw(*draw) for draw in draws))


def _padded_head_dim(config: DecoderConfig) -> int:
    return config.head_dim + -config.head_dim % _WIDEST_PANEL


def _address(tensor: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> int:
    if tensor.shape != shape or tensor.dtype != dtype or not tensor.is_contiguous():
        raise ValueError(f"expected contiguous {dtype} {shape}, got {tensor.dtype} {tensor.shape}")
    return tensor.data_ptr()


def _check_memory(status: int) -> None:
    if status:
        raise MemoryError("the kernels could not allocate their scratch space")
