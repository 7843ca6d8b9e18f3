import pytest
import torch
from torchmetrics.functional import image as reference

from splitaudit_core.data.images.similarity import psnr, ssim


def test_the_metrics_agree_with_torchmetrics_on_dim_images():
    generator = torch.Generator().manual_seed(0)
    first = 0.3 * torch.rand(4, 3, 24, 32, generator=generator)  # A guessed range would be 0.3.
    second = (first + 0.05 * torch.randn(first.shape, generator=generator)).clamp(0, 1)
    _, windows = reference.structural_similarity_index_measure(first, second, data_range=1.0, return_full_image=True)
    torch.testing.assert_close(ssim(first, second), windows[..., 5:-5, 5:-5].mean((1, 2, 3)), atol=1e-4, rtol=0)
    expected = reference.peak_signal_noise_ratio(first, second, data_range=1.0, dim=(1, 2, 3), reduction="none")
    torch.testing.assert_close(psnr(first, second), expected)
    assert (float(ssim(first, first).min()), float(psnr(first, first).min())) == pytest.approx((1, 100), abs=1e-4)
