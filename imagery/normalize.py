"""The one step between raw pixel values and a network, in training and prediction alike."""

import torch
from torch import Tensor, nn

from .preprocessing import Preprocessing


class Normalize(nn.Module):
    """Standardise each band of (N×)C×H×W raw values. No data (NaN) becomes 0, the band's mean."""

    mean: Tensor
    std: Tensor

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        # Not in the state dict: a checkpoint has them once, in its preprocessing.
        for name, values in (("mean", preprocessing.mean), ("std", preprocessing.std)):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32).view(-1, 1, 1), persistent=False)

    def forward(self, image: Tensor) -> Tensor:
        return (image - self.mean).div_(self.std).nan_to_num_(0.0)
