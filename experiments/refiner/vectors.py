"""Float32 vector arithmetic that Numba compiles for a CPU and for CUDA.

Numba promotes float32 to float64 in any operation with a Python literal or an integer, so every
such operand is wrapped in `f32`.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Vector = tuple[float, float, float]
Function = TypeVar("Function", bound=Callable[..., Any])

f32 = cast(Callable[[float], float], np.float32)
i32 = cast(Callable[[float], int], np.int32)
u32 = cast(Callable[[int], int], np.uint32)
ZERO, HALF, ONE = f32(0), f32(0.5), f32(1)


def compile_function(function: Function) -> Function:
    """Return `function` compiled lazily for the target of the kernel that calls it."""
    jit: Any = numba.njit
    return cast(Function, jit(fastmath=True, error_model="numpy")(function))


@compile_function
def load_vector(row: Array, column: int) -> Vector:
    return row[column], row[column + 1], row[column + 2]


@compile_function
def add_scaled(a: Vector, b: Vector, factor: float) -> Vector:
    return a[0] + b[0] * factor, a[1] + b[1] * factor, a[2] + b[2] * factor


@compile_function
def scale_vector(a: Vector, factor: float) -> Vector:
    return a[0] * factor, a[1] * factor, a[2] * factor


@compile_function
def multiply_vectors(a: Vector, b: Vector) -> Vector:
    return a[0] * b[0], a[1] * b[1], a[2] * b[2]


@compile_function
def divide_vectors(a: Vector, b: Vector) -> Vector:
    return a[0] / b[0], a[1] / b[1], a[2] / b[2]


@compile_function
def dot(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@compile_function
def cross(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@compile_function
def apply_matrix(row: Array, column: int, a: Vector) -> Vector:
    """Multiply `a` by the row-major 3x3 matrix that starts at `row[column]`."""
    return (
        dot(load_vector(row, column), a),
        dot(load_vector(row, column + 3), a),
        dot(load_vector(row, column + 6), a),
    )


@compile_function
def apply_transpose(row: Array, column: int, a: Vector) -> Vector:
    """Multiply `a` by the transpose of the matrix that starts at `row[column]`."""
    result = scale_vector(load_vector(row, column), a[0])
    result = add_scaled(result, load_vector(row, column + 3), a[1])
    return add_scaled(result, load_vector(row, column + 6), a[2])


@compile_function
def clamp_unit(value: float) -> float:
    return min(max(value, ZERO), ONE)
