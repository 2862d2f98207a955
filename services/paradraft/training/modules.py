"""torch's Linear and RMSNorm, made quick for bf16 on a CPU."""

import torch
from torch import Tensor, nn
from torch.nn import functional

ROWS_AT_A_TIME = 32


def project(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Keeps to few shapes on a CPU, where torch compiles a bf16 product anew for each."""
    num_missing = -len(rows) % ROWS_AT_A_TIME
    if not (num_missing and torch.is_autocast_enabled("cpu")):
        return functional.linear(rows, weight, bias)
    return functional.linear(functional.pad(rows, (0, 0, 0, num_missing)), weight, bias)[
        : len(rows)
    ]


def root_mean_square(matrix: Tensor) -> Tensor:
    """In parts, since a large model's embedding would take gigabytes in fp32."""
    squares = [part.float().square().sum() for part in matrix.split(4096)]
    return (torch.stack(squares).sum() / matrix.numel()).sqrt()


class Linear(nn.Linear):
    def forward(self, rows: Tensor) -> Tensor:
        return project(rows, self.weight, self.bias)


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        """In the input's precision, where torch's own would widen every activation."""
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).float().square() / x.shape[-1]
        return x * (scale + (self.eps or 0)).rsqrt().to(x.dtype) * self.weight.to(x.dtype)
