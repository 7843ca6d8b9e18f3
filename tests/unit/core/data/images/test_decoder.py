import pytest
import torch

from splitaudit_core.data.images.decoder import Decoder


@pytest.mark.parametrize("level", ["L0", "L1", "L2", "L3"])
@pytest.mark.parametrize("shape", [(8, 8, 8), (4, 28, 20), (5, 1, 1), (12,), (17, 6), (7, 6), (4, 4, 9)], ids=str)
def test_a_decoder_takes_any_cut_to_pixels(level, shape):
    pixels = Decoder(level, shape, (3, 28, 20))(torch.randn(2, *shape))
    assert pixels.shape == (2, 3, 28, 20)
    assert 0 <= pixels.min() < pixels.max() <= 1
