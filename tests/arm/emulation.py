"""A pytest plugin with which every C kernel is Arm's, run by qemu-user. Python stays native.

Weights and caches lie in memory that both processes map. Other arguments are copied there and back.
"""

import ctypes
import itertools
import os
import runpy
import struct
import subprocess
import tempfile
import weakref
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import torch

from paradraft.kernels import hardware
from paradraft.kernels.cpu import backend, library
from paradraft.kernels.cpu.packing import Arena

ROOT = Path(__file__).parents[2]
LANES, VOCAB_SIZE = 4, 261  # of the tiny models
REGION_BYTES = 2**30  # the second half is for one call's arguments

_folder = tempfile.TemporaryDirectory()
_program = Path(_folder.name, "serve_kernels")
_addresses = itertools.count(2**40, REGION_BYTES)
_libc = ctypes.CDLL(None)


def pytest_configure():
    with patch("setuptools.setup"):
        build = runpy.run_path(str(ROOT / "setup.py"))["KERNELS"]
    sources = [*build.sources, "tests/arm/serve_kernels.c", f"-I{Path(build.sources[0]).parent}"]
    flags = [*build.extra_compile_args, "-Wall", "-Werror", "-static", "-lm", "-o", _program]
    subprocess.run(["aarch64-linux-gnu-gcc", *sources, *flags], cwd=ROOT, check=True)


class EmulatedMachine(nullcontext):
    pool = None

    def __init__(self, instruction_set, num_threads):
        super().__init__()
        self.kernels, self.seconds, self.arena = self, library.Seconds(), Arena(LANES)
        descriptor, address = os.memfd_create("kernels"), next(_addresses)
        os.ftruncate(descriptor, REGION_BYTES)
        _libc.mmap(*map(ctypes.c_long, (address, REGION_BYTES, 3, 1, descriptor, 0)))
        weights = (ctypes.c_char * (REGION_BYTES // 2)).from_address(address)
        self.arena._free = torch.frombuffer(weights, dtype=torch.uint8)
        self._start = self._next = address + REGION_BYTES // 2
        self._results = []
        settings = instruction_set, num_threads, descriptor, address, REGION_BYTES
        self._process = subprocess.Popen(
            ["qemu-aarch64", _program, *map(str, settings)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[descriptor],
        )
        os.close(descriptor)
        weakref.finalize(self, self._process.communicate)

    def linear(self, _, matrix, source, output, rows):
        source = self._send(source, rows * matrix.num_inputs)
        output = self._send(output, rows * matrix.num_outputs, is_result=True)
        self._call("linear", self._send_bytes(matrix), source, output, rows)

    def rms_norm(self, _, source, gains, output, rows, width, epsilon):
        source = self._send(source, rows * width)
        output = self._send(output, rows * width, is_result=True)
        self._call("rms_norm", source, gains, output, rows, width, number=epsilon)

    def forward(self, _, decoder, batch, hidden, first_input, tap_layers, num_taps, taps):
        size = batch.num_rows * decoder.hidden_size
        return self._call(
            "forward",
            *self._send_pass(decoder, batch),
            self._send(hidden, size, is_result=True),
            self._send(first_input, batch.num_rows * decoder.layers[0].inputs[0].num_inputs),
            self._send_bytes(tap_layers),
            num_taps,
            self._send(taps, size * num_taps, is_result=True),
        )

    def store_context(self, _, decoder, batch, context):
        context = self._send(context, batch.num_rows * decoder.layers[0].inputs[0].num_inputs)
        return self._call("store_context", *self._send_pass(decoder, batch), context)

    def sample(self, _, logits, rows, width, token_ids, draws, columns):
        logits, token_ids = self._send(logits, rows * width), self._send(token_ids, width)
        columns = self._send(ctypes.addressof(columns), rows, is_result=True)
        return self._call(
            "sample", logits, rows, width, token_ids, self._send_bytes(draws), columns
        )

    def draw(self, _, head, source, rows, draws, columns):
        source, draws = self._send(source, rows * head.exact.num_inputs), self._send_bytes(draws)
        columns = self._send(ctypes.addressof(columns), rows, is_result=True)
        return self._call("draw", self._send_bytes(head), source, rows, draws, columns)

    def probabilities(self, _, logits, rows, width, draws, output):
        logits = self._send(logits, rows * width)
        output = self._send(output, rows * width, is_result=True)
        return self._call("probabilities", logits, rows, width, self._send_bytes(draws), output)

    def draft_chain(self, _, chain, batch, states, tokens, num_drafts, draws, guesses, least):
        width, chain = chain.decoder[0].hidden_size, library.Chain.from_buffer_copy(chain)
        chain.embedding = self._send(chain.embedding, VOCAB_SIZE * width // 2)
        chain.token_ids = self._send(chain.token_ids, chain.head.num_outputs)
        decoder, context = self._send_pass(chain.decoder[0], batch)
        return self._call(
            "draft_chain",
            self._send_bytes(struct.pack("q", decoder) + bytes(chain)[8:]),
            context,
            self._send(states, batch.num_rows * width),
            self._send_bytes(tokens),
            num_drafts,
            self._send_bytes(draws),
            self._send(ctypes.addressof(guesses), 2 * len(guesses), is_result=True),
            number=least,
        )

    def _send_pass(self, decoder, batch):
        layers = b"".join(map(bytes, decoder.layers[: decoder.num_layers]))
        width = decoder.num_layers * decoder.layers[0].own_down.num_inputs
        layer_inputs = self._send(batch.layer_inputs, batch.num_rows * width)
        decoder = struct.pack("q", self._send_bytes(layers)) + bytes(decoder)[8:]
        spans, blocks = (self._send_bytes(batch._objects[field]) for field in "01")
        batch = struct.pack("qqq", spans, blocks, layer_inputs) + bytes(batch)[24:]
        return self._send_bytes(decoder), self._send_bytes(batch)

    def _send(self, address, num_words, *, is_result=False):
        if not address:
            return 0
        copy = self._send_bytes(ctypes.string_at(address, 4 * num_words))
        if is_result:
            self._results.append((address, copy, 4 * num_words))
        return copy

    def _send_bytes(self, value):
        data, copy = bytes(value), self._next
        self._next += len(data) + -len(data) % 64
        ctypes.memmove(copy, data, len(data))
        return copy

    def _call(self, name, *words, number=0.0):
        offset, padding = getattr(library.Kernels, name).offset, [0] * (7 - len(words))
        self._process.stdin.write(struct.pack("8qd", offset, *words, *padding, number))
        self._process.stdin.flush()
        (status,) = struct.unpack("i", self._process.stdout.read(4))
        while self._results:
            ctypes.memmove(*self._results.pop())
        self._next = self._start
        return status


# On import, which comes before any test lists the instruction sets.
backend.Machine = EmulatedMachine
for module in (library, hardware):
    module.available_instruction_sets = lambda: ["neon-dot", "neon", "portable"]
