"""Models as a user would bring them."""

import numpy as np
import torch
from torch import nn

from splitaudit_core.models.builtin.vgg import vgg11


def small(dropout=0.2):
    return nn.Sequential(
        nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
        nn.Sequential(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.Dropout(dropout)),
        nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(4)),
        nn.Sequential(nn.Flatten(), nn.Linear(32, 32), nn.ReLU(), nn.Dropout(dropout)),
        nn.Linear(32, 10),
    )


def small_without_dropout():
    return small(dropout=0.0)


def vgg_without_dropout():
    model = vgg11(channels=1, width=1 / 16)
    model.dropout1.p = model.dropout2.p = 0.0
    return model


def flat_with_batch_norm():
    def block(inputs):
        return nn.Sequential(nn.Linear(inputs, 16), nn.BatchNorm1d(16), nn.ReLU())

    return nn.Sequential(nn.Flatten(), block(64), block(16), nn.Linear(16, 10))


def deep_without_batch_norm():
    hidden = (layer for inputs in (64, 32, 32, 32, 32) for layer in (nn.Linear(inputs, 32), nn.ReLU()))
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(32, 10))


def with_attention():
    """Its last hidden layer is narrower than its ten classes."""
    attention = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    head = nn.Flatten(), nn.Linear(64, 4), nn.Hardsigmoid(), nn.Linear(4, 10)
    return nn.Sequential(nn.Flatten(1, 2), nn.Linear(8, 8), attention, *head)


def transformer():
    attention = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    return nn.Sequential(nn.Flatten(1, 2), nn.Linear(8, 16), attention, nn.Flatten(), nn.Linear(128, 10))


class Recurrent(nn.Module):
    """It reads an image row by row. cuDNN's kernel for that has no gradient in eval mode, and no second derivative."""

    def __init__(self):
        super().__init__()
        self.rows, self.lstm, self.head = nn.Linear(8, 16), nn.LSTM(16, 32, batch_first=True), nn.Linear(32, 10)

    def forward(self, images):
        return self.head(self.lstm(self.rows(images[:, 0]))[0].mean(1))


class WithConstant(nn.Module):
    """Tracing turns the tensor that its forward pass makes into a constant."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(64, 32), nn.Linear(32, 32), nn.Linear(32, 10)

    def forward(self, images):
        return self.head(self.second(self.first(images.flatten(1)).relu()).relu() / torch.sqrt(torch.tensor(4.0)))


def many_classes():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 96), nn.ReLU(), nn.Linear(96, 200))


def wide():
    """Its client half, and a batch of its activations, are each over gRPC's default limit of 4 MiB."""
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 40_000), nn.ReLU(), nn.Linear(40_000, 10))


class View(nn.Module):
    def forward(self, maps):
        return maps.view(maps.size(0), -1)


class Shuffle(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.register_buffer("order", torch.arange(size).flip(0))

    def forward(self, values):
        return values[:, self.order]


def awkward():
    """A layer that needs the default memory layout, a table of indices, and a weight that is rebuilt at each call."""
    body = (
        nn.Conv2d(3, 32, 3, padding=1),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(32, 32, 3, padding=1),
    )
    head = nn.utils.spectral_norm(nn.Linear(512, 32)), nn.BatchNorm1d(32), nn.ReLU(), Shuffle(32), nn.Linear(32, 10)
    return nn.Sequential(*body, nn.ReLU(), View(), *head)


def for_large_images():
    return nn.Sequential(nn.AvgPool2d(28), nn.Flatten(), nn.Linear(192, 8), nn.ReLU(), nn.Linear(8, 2))


def plain(*head):
    body = nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(512, 32), nn.ReLU()
    return nn.Sequential(*body, *(head or [nn.Linear(32, 10)]))


def digits(inputs, part="train"):
    """Pixels in [0, 1], and labels."""
    arrays = np.load(inputs / "digits.npz")
    return torch.tensor(arrays[f"x_{part}"][:, None]) / 255, torch.tensor(arrays[f"y_{part}"])


def trained(model, inputs, mean=0.0, std=1.0, steps=200):
    (images, labels), adam = digits(inputs), torch.optim.Adam(model.parameters(), 3e-3)
    for rows in torch.randint(len(labels), (steps, 64), generator=torch.Generator().manual_seed(0)):
        adam.zero_grad()
        nn.functional.cross_entropy(model((images[rows] - mean) / std), labels[rows]).backward()
        adam.step()
    return model.eval()


class NamesDevices(nn.Module):
    """As scripts are often written, for whichever device their author had."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = nn.Linear(64, 32), Shifted(32, 32), nn.Linear(32, 10)

    def forward(self, images):
        hidden = self.first(images.to("cuda").flatten(1)).relu()
        return self.last(self.second(hidden).relu().cuda())


class Shifted(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs) + torch.ones(len(inputs), 1, device="cpu")
