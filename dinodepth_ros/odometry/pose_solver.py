"""The differentiable least-squares layer of both pose networks. `xp` is numpy or torch."""

from typing import Any

from dinodepth_ros.geometry.se3 import SKEW_BASIS

_DAMPING = 1e-3


class PoseSolver:
    """Damped Gauss-Newton, with (B, N, 2) residuals along and across the epipolar lines."""

    def __init__(self, xp: Any, before: Any, after: Any, inverse_range: Any) -> None:
        """Take (B, N, 3) bearing vectors in two frames, and (B, N, 1) inverse ranges before."""
        self._xp, self._before, self._after, self._inverse_range = xp, before, after, inverse_range
        self._skew_basis = xp.asarray(SKEW_BASIS, dtype=xp.float32)
        self._ones = xp.ones((3, 1), dtype=xp.float32)
        self.rotation = self._identity = xp.eye(3, dtype=xp.float32)[None]
        self.translation = before[:, :1] * 0

    def update_pose(self, weight: Any) -> None:
        xp, batch_size = self._xp, len(weight)
        jacobian = self._jacobian.reshape(batch_size, -1, 6)
        weight = (weight / weight.mean((1, 2))[:, None, None]).reshape(batch_size, -1, 1)
        weighted = (jacobian * weight).swapaxes(1, 2)
        hessian = weighted @ jacobian + _DAMPING * xp.eye(6, dtype=xp.float32)
        gradient = weighted @ self.residual.reshape(batch_size, -1, 1)
        update = -xp.linalg.solve(hessian, gradient)[..., 0]
        skew = (update[:, 3:] @ self._skew_basis).reshape(batch_size, 3, 3) / 2
        rotation = xp.linalg.solve(self._identity - skew, self._identity + skew)  # Cayley transform
        self.rotation = rotation @ self.rotation
        self.translation = self.translation @ rotation.swapaxes(1, 2) + update[:, None, :3]

    def linearize_residuals(self) -> None:
        rotated = self._before @ self.rotation.swapaxes(1, 2)
        points = rotated + self._inverse_range * self.translation
        length = self.compute_norms(points)
        ray, inverse_range = points / length, self._inverse_range / length
        heading = self.translation + 1e-6  # an arbitrary direction at zero translation
        along = heading - ray * (ray @ heading.swapaxes(1, 2))
        self.parallax = inverse_range * (length := self.compute_norms(along))
        along, i, j = along / length, [1, 2, 0], [2, 0, 1]
        across = ray[..., i] * along[..., j] - ray[..., j] * along[..., i]
        error, concatenate = ray - self._after, self._xp.concatenate
        self.residual = concatenate([self._compute_dot(v, error) for v in (along, across)], -1)
        rows = [inverse_range * along, across, inverse_range * across, -along]
        self._jacobian = concatenate(rows, -1)

    def compute_norms(self, vectors: Any) -> Any:
        return self._xp.sqrt(self._compute_dot(vectors, vectors) + 1e-18)

    def _compute_dot(self, first: Any, second: Any) -> Any:
        return (first * second) @ self._ones  # much faster than a sum over an axis of length 3
