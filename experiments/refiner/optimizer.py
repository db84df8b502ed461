"""Muon for spatial kernels and Adam for the rest, with all state in device tensors."""

import math

import torch
from torch import Tensor, nn

MUON_RATE, MUON_MOMENTUM, MUON_DECAY = 0.008, 0.9, 0.03
ADAM_RATE, ADAM_BETAS = 2e-3, (0.9, 0.98)
MAX_GRADIENT_NORM = 1.0


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Move the singular values of `matrix` near 1 by Newton-Schulz iterations."""
    matrix = matrix / (matrix.square().sum().sqrt() + 1e-7)
    for _ in range(4):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=3.4445)
    return matrix


class Optimizer:
    """`apply_gradients` never synchronizes with the host, so a CUDA graph can capture it."""

    def __init__(self, model: nn.Module) -> None:
        self._kernels: list[Tensor] = []
        self._others: list[Tensor] = []
        for parameter in model.parameters():
            is_kernel = parameter.ndim == 4 and parameter.shape[-1] > 1
            (self._kernels if is_kernel else self._others).append(parameter)
        self.parameters = self._kernels + self._others
        kernel_size, other_size = (
            sum(parameter.numel() for parameter in group) for group in (self._kernels, self._others)
        )
        sizes = {"momentum": kernel_size, "mean": other_size, "variance": other_size}
        sizes |= {"step_count": 1, "skipped_count": 1}
        device = self.parameters[0].device
        self.state = {name: torch.zeros(size, device=device) for name, size in sizes.items()}
        self.rate_factor = torch.zeros((), device=device)

    @torch.no_grad()
    def apply_gradients(self, gradients: tuple[Tensor, ...]) -> None:
        """Update `parameters`. Gradients whose norm is not finite are replaced by 0."""
        state = self.state
        flat = torch.cat([gradient.reshape(-1) for gradient in gradients])
        norm = flat.square().sum().sqrt()
        is_corrupt = ~norm.isfinite()
        flat = (flat * (MAX_GRADIENT_NORM / (norm + 1e-9)).clamp(max=1)).masked_fill(is_corrupt, 0)
        state["skipped_count"].add_(is_corrupt)
        state["step_count"].add_(1)
        kernel_gradient, gradient = flat.split([len(state["momentum"]), len(state["mean"])])

        momentum = state["momentum"].mul_(MUON_MOMENTUM).add_(kernel_gradient)
        directions = (kernel_gradient + MUON_MOMENTUM * momentum).split(
            [kernel.numel() for kernel in self._kernels]
        )
        rate = MUON_RATE * self.rate_factor
        retention = 1 - MUON_DECAY * rate
        for kernel, direction in zip(self._kernels, directions, strict=True):
            update = orthogonalize_matrix(direction.view(len(kernel), -1))
            kernel.mul_(retention).sub_(update.view(kernel.shape) * rate)

        first, second = (1 - (state["step_count"] * math.log(beta)).exp() for beta in ADAM_BETAS)
        mean = state["mean"].lerp_(gradient, 1 - ADAM_BETAS[0]) / first
        variance = state["variance"].lerp_(gradient.square(), 1 - ADAM_BETAS[1]) / second
        updates = ADAM_RATE * self.rate_factor * mean / (variance.sqrt() + 1e-8)
        sizes = [parameter.numel() for parameter in self._others]
        for parameter, update in zip(self._others, updates.split(sizes), strict=True):
            parameter.sub_(update.view(parameter.shape))
