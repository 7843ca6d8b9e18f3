import pytest
import torch

from splitaudit_core.models.builtin.vgg import vgg11


@pytest.mark.parametrize("size", [(8, 8), (28, 28), (40, 70)])
def test_vgg11_takes_any_image_size(size):
    assert vgg11(channels=1, classes=7, width=0.1)(torch.rand(2, 1, *size)).shape == (2, 7)
