"""Local contrast normalisation, which leaves the model only faint traces of an image's brightness and colour."""

from typing import Literal

import torch
from torch import Tensor, nn

from splitaudit_core.data.images.format import ImageFormat
from splitaudit_core.data.modality import Modality
from splitaudit_core.defences.base import Defence
from splitaudit_core.errors import InputError
from splitaudit_core.settings import Count

LEAST_CONTRAST = 0.01  # In pixels from 0 to 1. Below this, a flat area's noise would be magnified into detail.
USUAL_CONTRAST = 0.25  # Of a photograph, which the model's first layer may have been made for.
SIDE_PER_RADIUS = 32


class ContrastNormalisation(Defence):
    """Each pixel loses the mean of those within `radius`, and is divided by the contrast that is left there."""

    name: Literal["contrast-normalisation"] = "contrast-normalisation"
    radius: Count | None = None

    def input_layer(self, modality: Modality) -> nn.Module:
        if not isinstance(modality, ImageFormat):
            raise InputError(f"defence.{self.name} needs images, and data.source holds {modality.noun}")
        radius = self.radius or max(1, min(modality.shape[1:]) // SIDE_PER_RADIUS)
        return LocalContrast(radius, modality.std or (1.0,))


class LocalContrast(nn.Module):
    def __init__(self, radius: int, std: tuple[float, ...]) -> None:
        """`std` is what the pixels were divided by."""
        super().__init__()
        self._radius, self._std = radius, std

    def forward(self, inputs: Tensor) -> Tensor:
        with torch.autocast(inputs.device.type, enabled=False):  # A small difference of large numbers.
            std = inputs.new_tensor(self._std).view(-1, 1, 1)
            pixels = (inputs * std).contiguous()
            detail = pixels - self._local_mean(pixels)
            variance = self._local_mean(detail.square().mean(1, keepdim=True))
            return detail * (variance + LEAST_CONTRAST**2).rsqrt() * (USUAL_CONTRAST / std)

    def _local_mean(self, images: Tensor) -> Tensor:
        """As matrix products, which are many times quicker than pooling."""
        for _ in range(2):
            places = torch.arange(images.shape[-1], device=images.device)
            near = ((places[:, None] - places).abs() <= self._radius).to(images.dtype)
            images = (images @ (near / near.sum(0))).mT
        return images
