"""Products with GGUF's quantised types, against the gguf package's weights."""

import gguf
import numpy as np
import pytest
import torch

from paradraft.models.blocks import Blocks, round_to_blocks
from paradraft.models.layers import Projection
from paradraft.models.tensors import BLOCK_TYPES as SIZES
from support.gguf_files import BLOCK_TYPES, dequantize, random_blocks
from support.models import INSTRUCTION_SETS, make_backend

with_each_set = pytest.mark.parametrize("kernels", INSTRUCTION_SETS)
with_each_type = pytest.mark.parametrize("kind", BLOCK_TYPES)


def multiply(backend, kind, rows, inputs, bias=None):
    linear = backend.linear(Projection(Blocks(kind, torch.from_numpy(rows)), bias))
    with backend.working():
        return linear(inputs)


def exact_in_8_bits(rng, num_rows, num_inputs):
    """Each group has a step of its own."""
    integers = rng.integers(-127, 128, (num_rows, num_inputs // 32, 32))
    integers[..., rng.integers(32)] = 127
    steps = 2.0 ** rng.integers(-9, -4, (*integers.shape[:2], 1))
    return torch.from_numpy(integers * steps).float().flatten(1)


def test_the_sizes_of_blocks_are_those_of_the_package():
    theirs = {kind: gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]] for kind in BLOCK_TYPES}
    assert theirs == SIZES


@with_each_set
@with_each_type
def test_every_weight_is_the_file_s(kernels, kind):
    rows = random_blocks(np.random.default_rng(0), kind, 37, 512)
    weights = multiply(make_backend(kernels), kind, rows, 127 * torch.eye(512)).T / 127
    torch.testing.assert_close(weights, dequantize(rows, kind), atol=1e-7, rtol=1e-6)


@with_each_set
@with_each_type
def test_products_are_right_at_any_shape(kernels, kind):
    backend, rng = make_backend(kernels), np.random.default_rng(1)
    for num_rows in [*range(1, 10), 21]:
        num_outputs, num_inputs = rng.integers(1, 80), SIZES[kind].num_weights * rng.integers(1, 6)
        rows = random_blocks(rng, kind, num_outputs, num_inputs)
        inputs, bias = exact_in_8_bits(rng, num_rows, num_inputs), torch.randn(num_outputs)
        expected = inputs.double() @ dequantize(rows, kind).double().T + bias
        actual = multiply(backend, kind, rows, inputs, bias)
        torch.testing.assert_close(actual, expected.float(), atol=1e-4, rtol=0)


@with_each_set
@with_each_type
def test_the_largest_codes_and_inputs_overflow_nothing(kernels, kind):
    rows = random_blocks(np.random.default_rng(2), kind, 4, SIZES[kind].num_weights)
    codes = slice(0, 192) if kind == "Q6_K" else slice(4 if kind[-1] in "1K" else 2, None)
    rows[:, codes] = np.array([0xFF, 0x80, 0x7F, 0], np.uint8)[:, None]
    inputs = torch.tensor([[1.0], [-1.0]]).repeat(1, SIZES[kind].num_weights)
    actual = multiply(make_backend(kernels), kind, rows, inputs)
    torch.testing.assert_close(actual, inputs @ dequantize(rows, kind).T, atol=1e-4, rtol=1e-5)


@with_each_set
@with_each_type
def test_a_row_gives_the_same_bits_in_any_company(kernels, kind):
    rows = random_blocks(np.random.default_rng(3), kind, 330, 1280)
    inputs = torch.randn(45, 1280, generator=torch.manual_seed(0))
    whole = multiply(make_backend(kernels, threads=1), kind, rows, inputs)  # in blocks of panels
    backend = make_backend(kernels, threads=3)
    linear = backend.linear(Projection(Blocks(kind, torch.tensor(rows))))
    with backend.working():
        assert torch.cat([linear(part) for part in inputs.split([*range(1, 10)])]).equal(whole)


@with_each_set
def test_more_rows_than_can_be_rounded_at_once(kernels):
    rng = np.random.default_rng(4)
    rows, inputs = random_blocks(rng, "Q4_0", 3, 2**15), exact_in_8_bits(rng, 131, 2**15)
    actual = multiply(make_backend(kernels), "Q4_0", rows, inputs)
    torch.testing.assert_close(actual, inputs @ dequantize(rows, "Q4_0").T, atol=1e-3, rtol=0)


@with_each_set
@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_rounding_hides_no_broken_input_and_spoils_no_other_row(kernels, bad):
    rows, inputs = random_blocks(np.random.default_rng(5), "Q4_0", 5, 64), torch.zeros(3, 64)
    inputs[1, 40] = bad
    outputs = multiply(make_backend(kernels), "Q4_0", rows, inputs)
    assert not outputs[1].isfinite().any()
    assert not outputs[::2].any()


@with_each_set
def test_every_fp16_is_widened_exactly(kernels):
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16)[:, None]
    widened = make_backend(kernels).linear(Projection(halves))(torch.ones(1, 1))
    torch.testing.assert_close(widened.T, halves.float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
def test_rounding_on_loading_gives_the_package_s_bytes(kind):
    weight = torch.randn(1100, 1024, generator=torch.manual_seed(0)).bfloat16()
    weight[0] = 0
    theirs = gguf.quantize(weight.float().numpy(), gguf.GGMLQuantizationType[kind])
    assert round_to_blocks(weight, kind).rows.equal(torch.from_numpy(theirs))


@with_each_type
def test_a_tables_rows_are_read_exactly(kind):
    rows, ids = random_blocks(np.random.default_rng(4), kind, 9, 512), torch.tensor([8, 0, 3, 3])
    table, backend = Blocks(kind, torch.tensor(rows)), make_backend()
    assert backend.look_up(table, ids).equal(dequantize(rows, kind)[ids])
    with pytest.raises(IndexError):
        backend.look_up(table, ids + 1)
