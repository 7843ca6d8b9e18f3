import pytest
import torch

from splitaudit.evaluation.transfer import Transfer, TransferSettings
from splitaudit_core.data.images.format import ImageFormat
from splitaudit_core.data.images.pixels import normalise
from splitaudit_core.data.stored import LabelledSet
from splitaudit_core.models.architecture import Architecture
from splitaudit_core.runtime.compute import Compute
from splitaudit_core.runtime.metrics import MetricsLogger
from splitaudit_core.settings import ComputeSettings


def test_examples_are_valid_images_within_their_steps_even_from_a_saturated_surrogate(tmp_path):
    torch.manual_seed(0)
    image_format = ImageFormat(shape=(1, 8, 8), mean=(0.5,), std=(0.25,), augment=())
    architecture = Architecture(name="own", width=1, server_layers=1, classes=10, modality=image_format)
    surrogate = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
    surrogate[1].weight.data *= 1e4
    pixels = torch.rand(1, 1, 8, 8).round()
    clean = normalise(pixels, image_format)
    transfer = Transfer(TransferSettings(), LabelledSet(pixels, surrogate(clean).argmax(1)), architecture)
    fgsm, pgd = transfer.craft(surrogate, Compute(ComputeSettings(device="cpu")), MetricsLogger(tmp_path))
    for examples in (fgsm, pgd):
        assert (examples - clean).abs().max() == pytest.approx(0.1, abs=1e-4)
        assert examples.abs().max() <= 2
