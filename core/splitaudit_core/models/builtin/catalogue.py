"""The built-in models by name."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from torch import nn

from splitaudit_core.models.builtin.cnn1d import cnn1d
from splitaudit_core.models.builtin.mlp import mlp
from splitaudit_core.models.builtin.mobilenet import mobilenet_v2
from splitaudit_core.models.builtin.resnet import resnet
from splitaudit_core.models.builtin.vgg import vgg11

USUAL_SERVER_LAYERS = 5


@dataclass(frozen=True)
class BuiltIn:
    function: Callable[..., nn.Module]
    kind: Literal["images", "signals"] | None = "images"  # Of the data that it takes. None: any.
    server_layers: int = USUAL_SERVER_LAYERS  # Where a config names no cut.

    def build(self, shape: tuple[int, ...], classes: int, width: float, **options: Any) -> nn.Module:
        inputs = {"channels": shape[0]} if self.kind == "images" else {"shape": shape}
        return self.function(**inputs, classes=classes, width=width, **options)


BUILT_IN = {
    "vgg11": BuiltIn(vgg11),
    "resnet18": BuiltIn(partial(resnet, (64, 128, 256, 512), 2, projection=True)),
    "resnet20": BuiltIn(partial(resnet, (16, 32, 64), 3, projection=False)),
    "resnet32": BuiltIn(partial(resnet, (16, 32, 64), 5, projection=False)),
    "mobilenetv2": BuiltIn(mobilenet_v2),
    "mlp": BuiltIn(mlp, kind=None, server_layers=2),
    "cnn1d": BuiltIn(cnn1d, kind="signals", server_layers=2),
}
