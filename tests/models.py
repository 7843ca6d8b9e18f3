"""Models as a user would bring them."""

from torch import nn

from splitaudit_core.models.vgg import vgg11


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


def wide():
    """Its client half, and a batch of its activations, are each over gRPC's default limit of 4 MiB."""
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 40_000), nn.ReLU(), nn.Linear(40_000, 10))
