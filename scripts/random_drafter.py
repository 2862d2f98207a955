"""Writes the bundled drafter with random weights, to measure what a useless one costs."""

import argparse
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import paradraft

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=Path)
out = parser.parse_args().out

bundled = Path(paradraft.__file__).parent / "drafter" / "bundled"
tensors = load_file(bundled / "model.safetensors")
torch.manual_seed(0)
for name, tensor in tensors.items():
    if tensor.is_floating_point() and tensor.dim() == 2:
        tensors[name] = tensor.std() * torch.randn_like(tensor)
out.mkdir(parents=True)
shutil.copy(bundled / "config.json", out)
save_file(tensors, out / "model.safetensors")
