import torch

from splitaudit_core.data.images.format import ImageFormat
from splitaudit_core.data.images.pixels import augment


def test_augmentation_shifts_and_mirrors_each_image_by_its_own_draw():
    image = torch.arange(1, 129, dtype=torch.uint8).view(2, 8, 8)
    image_format = ImageFormat(shape=(2, 8, 8), mean=(0, 0), std=(1, 1), augment=("crop", "flip"))
    views = (
        (augment(image.expand(400, -1, -1, -1), image_format, torch.Generator().manual_seed(0)) * 255).round().byte()
    )
    padded = torch.nn.functional.pad(image, (1, 1, 1, 1))
    crops = torch.stack([padded[:, top : top + 8, left : left + 8] for top in range(3) for left in range(3)])
    assert torch.equal(views.unique(dim=0), torch.cat([crops, crops.flip(3)]).unique(dim=0))


def test_rotation_keeps_the_centre_and_moves_the_edge():
    image = torch.rand(1, 1, 9, 9, generator=torch.Generator().manual_seed(0))
    image_format = ImageFormat(shape=(1, 9, 9), mean=(0,), std=(1,), augment=("rotate",))
    rotated = augment(image, image_format, torch.Generator().manual_seed(1))
    torch.testing.assert_close(rotated[..., 4, 4], image[..., 4, 4])
    assert not torch.allclose(rotated[..., 0, :], image[..., 0, :], atol=0.01)
