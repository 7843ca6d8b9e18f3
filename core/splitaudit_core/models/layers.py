"""Telling layers apart: families whose common base classes in torch are private, and which layers hold a matrix."""

from torch import nn
from torch.nn.utils.parametrize import ParametrizationList, is_parametrized

BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm
InstanceNorm = nn.InstanceNorm1d | nn.InstanceNorm2d | nn.InstanceNorm3d
Dropout = nn.Dropout | nn.Dropout1d | nn.Dropout2d | nn.Dropout3d | nn.AlphaDropout | nn.FeatureAlphaDropout
Convolution = nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d


def children(module: nn.Module) -> dict[str, nn.Module]:
    """`named_children` would skip a layer that appears twice, such as a shared ReLU."""
    return {name: each for name, each in module.named_modules(remove_duplicate=False) if name and "." not in name}


def weight_layers(module: nn.Module) -> int:
    """How many convolutions, linear layers and the like it holds."""
    return sum(map(_has_own_matrix, module.modules()))


def _has_own_matrix(layer: nn.Module) -> bool:
    if isinstance(layer, nn.Linear | Convolution):
        return True
    if isinstance(layer, ParametrizationList):  # Its tensors count as those of the layer that it belongs to.
        return False
    weights = list(layer.parameters(recurse=False))
    weights += layer.get_submodule("parametrizations").parameters() if is_parametrized(layer) else ()
    # A scale for each channel may be shaped 1 x C x 1 x 1, and LayerNorm's may be shaped like an input.
    matrices = [weight for weight in weights if weight.squeeze().dim() > 1]
    return bool(matrices) and not isinstance(layer, nn.LayerNorm | nn.RMSNorm)
