"""How alike two batches of images are. Pixels are in [0, 1], and each function gives one figure for each image."""

import torch
from torch import Tensor

WINDOW, SIGMA = 11, 1.5
MEAN_FLOOR, VARIANCE_FLOOR = 0.01**2, 0.03**2  # SSIM's constants for a range of 1.
MAX_PSNR = 100


def mse(first: Tensor, second: Tensor) -> Tensor:
    return (first - second).square().flatten(1).mean(1)


def psnr(first: Tensor, second: Tensor) -> Tensor:
    return (-10 * mse(first, second).log10()).clamp(max=MAX_PSNR)


def ssim(first: Tensor, second: Tensor) -> Tensor:
    """Over Gaussian windows that lie inside the image.

    Clients take its gradient at every step, and as matrix products that is many times quicker than a library's filters.
    """
    down, across = (_windows(size).to(first) for size in first.shape[2:])
    moments = torch.stack([first, second, first.square() + second.square(), first * second])
    mean1, mean2, squares, product = ((moments @ across).mT @ down).unbind()
    mean_product, mean_squares = mean1 * mean2, mean1.square() + mean2.square()
    brightness = (2 * mean_product + MEAN_FLOOR) / (mean_squares + MEAN_FLOOR)
    structure = (2 * (product - mean_product) + VARIANCE_FLOOR) / (squares - mean_squares + VARIANCE_FLOOR)
    return (brightness * structure).flatten(1).mean(1)


def _windows(size: int) -> Tensor:
    """size x positions. The window shrinks to fit a smaller image."""
    width = min(WINDOW, size)
    offsets = torch.arange(size)[:, None] - torch.arange(size - width + 1) - (width - 1) / 2
    weights = (-0.5 * (offsets / SIGMA) ** 2).exp() * (offsets.abs() < width / 2)
    return weights / weights.sum(0)
