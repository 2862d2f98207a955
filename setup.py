"""Builds the CPU kernels. Everything else about the package is in pyproject.toml."""

import os
from pathlib import Path

from setuptools import Extension, setup

SOURCE = Path("services/paradraft/kernels/cpu/csrc")
KERNELS = Extension(
    "paradraft.kernels.cpu._kernels",
    sources=sorted(map(str, SOURCE.glob("*.c"))),
    depends=sorted(map(str, SOURCE.glob("*.h"))),
    # Left to itself, the compiler may fuse a multiply and an add in one copy of a loop and not in
    # another, and a row's result would then depend on its batch.
    extra_compile_args=[
        "-std=gnu11",
        "-O3",
        "-g0",
        "-ffp-contract=off",
        "-fno-math-errno",
        "-pthread",
    ],
    extra_link_args=["-pthread"],
    libraries=["m"],
    optional=True,  # Without a compiler the package runs on torch alone.
)

# A further environment of one checkout can use the kernels that are there.
setup(ext_modules=[] if os.environ.get("KEEP_BUILT_KERNELS") else [KERNELS])
