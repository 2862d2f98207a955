"""Muon for the matrices, and AdamW for the rest.

Muon is momentum, with each matrix's update orthogonalised by Newton-Schulz iteration. torch's own
always iterates in bf16, which takes seconds a step on a CPU without it.
"""

import torch
from torch import Tensor

from paradraft.training.algorithms.network import TrainableNetwork

MOMENTUM = 0.9
WEIGHT_DECAY = 0.1
NUM_ITERATIONS = 4
COEFFICIENTS = (3.4445, -4.7750, 2.0315)


class Optimizer:
    def __init__(self, network: TrainableNetwork) -> None:
        self._dtype = network.frozen.head.dtype
        self._parameters = dict(network.named_parameters())
        self._momenta = {
            name: torch.zeros_like(value)
            for name, value in self._parameters.items()
            if value.ndim == 2 and name.startswith(("fc.", "layers."))
        }
        others = [
            value
            for name, value in self._parameters.items()
            if value.requires_grad and name not in self._momenta
        ]
        self._adam = torch.optim.AdamW(others, betas=(0.9, 0.98), weight_decay=0.0, fused=True)
        for value in others:  # AdamW would make these at its first step, too late to be restored
            self._adam.state[value] = {
                "step": value.new_zeros(()),
                "exp_avg": torch.zeros_like(value),
                "exp_avg_sq": torch.zeros_like(value),
            }

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        self._adam.param_groups[0]["lr"] = learning_rate
        self._adam.step()
        for name, momentum in self._momenta.items():
            matrix = self._parameters[name]
            assert matrix.grad is not None
            momentum.lerp_(matrix.grad, 1 - MOMENTUM)
            update = orthogonalize(matrix.grad.lerp(momentum, MOMENTUM).to(self._dtype))
            size_of_adam = 0.2 * max(matrix.shape) ** 0.5  # so that the two share a learning rate
            matrix.mul_(1 - learning_rate * WEIGHT_DECAY)
            matrix.sub_(update, alpha=learning_rate * size_of_adam)

    def live_tensors(self) -> dict[str, Tensor]:
        """All that a step changes. Writing to them restores an earlier moment."""
        tensors: dict[str, Tensor] = {}
        for name, value in self._parameters.items():
            state = (
                {"momentum": self._momenta[name]}
                if name in self._momenta
                else self._adam.state.get(value, {})
            )
            tensors |= {f"{name}:{part}": state[part] for part in state} | {name: value.detach()}
        return tensors


def orthogonalize(matrix: Tensor) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T.contiguous()).T
    linear, cubic, quintic = COEFFICIENTS
    matrix = matrix / matrix.norm().clamp(min=1e-7)
    gram = matrix @ matrix.T
    # This brings the singular values to at most 1, and far nearer to it than the norm does.
    scales = gram.abs().sum(1, keepdim=True).clamp(min=1e-12).rsqrt()
    matrix, gram = matrix * scales, gram * scales * scales.T
    for iteration in range(NUM_ITERATIONS):
        gram = matrix @ matrix.T if iteration else gram
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=linear)
    return matrix
