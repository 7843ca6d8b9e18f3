"""Reconstructions beside their originals, as PNG. They are the first that were sent, not the best."""

import io
from collections.abc import Callable

import torch
from PIL import Image
from torch import Tensor

from splitaudit_core.data.images.pixels import conform
from splitaudit_core.data.signals.layout import channels_first

PICTURED, TILE, GAP = 12, 64, 2
PLOTTED_SIGNALS, PLOTTED_CHANNELS = 6, 3


def _images(originals: Tensor, rebuilt: Tensor) -> bytes:
    """Each reconstruction is under its original."""
    height, width = originals.shape[2:]
    tiles = torch.stack([originals[:PICTURED], rebuilt[:PICTURED]])
    tiles = conform(tiles.flatten(0, 1)[:, :3], (3, height, width)).unflatten(0, tiles.shape[:2])
    zoom = max(1, TILE // max(height, width))
    tiles = torch.nn.functional.pad(tiles.repeat_interleave(zoom, 3).repeat_interleave(zoom, 4), (GAP,) * 4, value=1)
    sheet = (255 * tiles.permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)).round().byte()
    Image.fromarray(sheet.numpy()).save(image := io.BytesIO(), format="png")
    return image.getvalue()


def _signals(originals: Tensor, rebuilt: Tensor) -> bytes:
    from matplotlib.figure import Figure  # It takes a while to import, and most runs draw no signal.

    originals, rebuilt = (channels_first(each)[:PLOTTED_SIGNALS, :PLOTTED_CHANNELS] for each in (originals, rebuilt))
    figure = Figure(figsize=(9, 2.6), layout="constrained")
    for plots, signals in zip(
        figure.subplots(2, len(originals), sharey=True, squeeze=False), (originals, rebuilt), strict=True
    ):
        for plot, signal in zip(plots, signals, strict=True):
            plot.plot(signal.T, linewidth=1)
            plot.set(xticks=[], yticks=[])
    figure.savefig(image := io.BytesIO(), format="png", dpi=100)
    return image.getvalue()


PICTURES: dict[str, Callable[[Tensor, Tensor], bytes]] = {"images": _images, "signals": _signals}
