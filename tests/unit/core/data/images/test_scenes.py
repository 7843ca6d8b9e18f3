import pytest
import torch

from splitaudit_core.data.images.scenes import random_scenes


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 8, 8), (4, 5, 21), (1, 1, 9)])
def test_scenes_come_in_any_shape_at_the_scale_of_normalised_images(shape):
    scenes = random_scenes(200, shape, torch.Generator().manual_seed(0), torch.device("cpu"))
    assert scenes.shape == (200, *shape)
    assert 0.5 < scenes.std() < 1.6
