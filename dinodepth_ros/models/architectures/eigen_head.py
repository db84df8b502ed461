"""The `eigen` head: a small version of the coarse and fine networks of Eigen et al. (2014)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from dinodepth_ros.models.architectures.layers import resize_like, zero_initialize
from dinodepth_ros.models.architectures.lite_head import PATCH_PX

INPUT_GRID, OUTPUT_GRID = (6, 8), (15, 20)  # of the fully connected layers
REDUCED_WIDTH, HIDDEN_WIDTH, FINE_WIDTH = 32, 256, 16


class EigenHead(nn.Module):
    """Predicts the maps of `LiteHead`, with inverse depth in meters."""

    def __init__(self, width: int) -> None:
        """`width` is that of the encoder's last features, which replace AlexNet's."""
        super().__init__()
        self.narrow = nn.Conv2d(width, REDUCED_WIDTH, 1)
        self.coarse = nn.Sequential(
            nn.Flatten(),
            nn.Linear(REDUCED_WIDTH * INPUT_GRID[0] * INPUT_GRID[1], HIDDEN_WIDTH),
            nn.ReLU(),
            nn.Linear(HIDDEN_WIDTH, 4 * OUTPUT_GRID[0] * OUTPUT_GRID[1]),
            nn.Unflatten(1, (4, *OUTPUT_GRID)),
        )
        self.first = nn.Sequential(
            nn.Conv2d(3, FINE_WIDTH - 4, 9, 2, 4), nn.MaxPool2d(2), nn.ReLU()
        )
        self.fine = nn.Sequential(nn.Conv2d(FINE_WIDTH, FINE_WIDTH, 5, padding=2), nn.ReLU())
        self.output = zero_initialize(nn.Conv2d(FINE_WIDTH, 4, 5, padding=2))

    def forward(self, features: Sequence[Tensor], image: Tensor, *, refine: bool = True) -> Tensor:
        """Map the features and the (B, H, W, 3) image to (B, 4, H/2, W/2)."""
        if (grid := features[-1]).ndim == 3:  # a ViT's tokens
            grid = grid[:, 1:].unflatten(1, (image.shape[1] // PATCH_PX, -1))
        grid = functional.avg_pool2d(self.narrow(grid.permute(0, 3, 1, 2)), 3, 1, 1)
        maps = self.coarse(functional.interpolate(grid, INPUT_GRID, mode="bilinear")).float()
        if refine:
            image_features = self.first(image.permute(0, 3, 1, 2))
            maps = resize_like(maps, image_features)
            maps = maps + self.output(self.fine(torch.cat([maps, image_features], 1)))
        output_size = image.shape[1] // 2, image.shape[2] // 2
        return functional.interpolate(maps, output_size, mode="bilinear")
