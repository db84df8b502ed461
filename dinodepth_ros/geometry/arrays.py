"""Array aliases. Shapes are given in comments where they are used."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
Pose = NDArray[Any]  # (4, 4) rigid transform, named target_from_source, in meters
Size = tuple[int, int]  # width, height
