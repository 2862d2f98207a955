"""Muon: momentum, with each matrix's update orthogonalised by Newton-Schulz iteration.

torch.optim.Muon always iterates in bf16, which takes seconds a step on a CPU without it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

MOMENTUM = 0.95
WEIGHT_DECAY = 0.1
NUM_ITERATIONS = 5
COEFFICIENTS = (3.4445, -4.7750, 2.0315)


class Muon:
    def __init__(self, matrices: Sequence[Tensor], dtype: torch.dtype) -> None:
        self._matrices = matrices
        self._momenta = [torch.zeros_like(matrix) for matrix in matrices]
        self._dtype = dtype

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        for matrix, momentum in zip(self._matrices, self._momenta, strict=True):
            assert matrix.grad is not None
            momentum.lerp_(matrix.grad, 1 - MOMENTUM)
            update = _orthogonalize(matrix.grad.lerp(momentum, MOMENTUM).to(self._dtype))
            size_of_adam = 0.2 * max(matrix.shape) ** 0.5  # so that the two share a learning rate
            matrix.mul_(1 - learning_rate * WEIGHT_DECAY)
            matrix.sub_(update, alpha=learning_rate * size_of_adam)


def _orthogonalize(matrix: Tensor) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalize(matrix.T.contiguous()).T
    linear, cubic, quintic = COEFFICIENTS
    matrix = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(NUM_ITERATIONS):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=linear)
    return matrix
