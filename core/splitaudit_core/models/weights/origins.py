"""Telling the values that a user's code sets from those that it loads or learns, by watching it run."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker
from torch.utils.weak import WeakIdKeyDictionary

from splitaudit_core.models.allocations import WeighedOperations
from splitaudit_core.models.nested import leaves

MAX_TYPED = 16  # A list or an array with more numbers than this was probably read from a file.
OVERWRITING = {"copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", "exponential_", "random_"}


class Origin(IntEnum):
    """Of a tensor's values. A result has the highest origin among its operands."""

    CONSTANT = 0
    RANDOM = 1
    UNSET = 2  # Memory from `torch.empty`, at least in part.
    LOADED = 3  # Or learned.


# An origin, and the length of the longest Python list or NumPy array that went into the values.
_History = tuple[Origin, int]


class OriginTracker(WeighedOperations):
    """Memory that no operation within this block has filled holds something that was loaded."""

    def __init__(self, remedy: str) -> None:
        super().__init__("building the model", remedy)
        self._histories = WeakIdKeyDictionary()
        self._passes = ModuleTracker()  # Never entered: it tells a backward pass without its hooks.

    def origins(self, model: nn.Module) -> list[Origin]:
        """In the order of its state dict."""
        tensors = model.state_dict(keep_vars=True).values()
        # Where weights came from arrays, so did the biases and scales, however short.
        from_arrays = any(self._history(each)[1] > MAX_TYPED for each in model.parameters())
        longest = 0 if from_arrays else MAX_TYPED
        return [Origin.LOADED if length > longest else origin for origin, length in map(self._history, tensors)]

    def run(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result, name = super().run(function, args, kwargs), function.overloadpacket.__name__
        if name == "lift_fresh":
            self._record([result], (Origin.CONSTANT, result.numel()))
        elif name != "set_" and not function.is_view:
            in_place = name.endswith("_")
            replaced = name in OVERWRITING and args[0].nbytes == args[0].untyped_storage().nbytes()
            shape_only = name.endswith("_like") or name.startswith("new_")
            read = [value for key, value in kwargs.items() if key != "out"]
            operands = leaves((args[1:] if replaced or shape_only else args, read))
            histories = [self._history(each) for each in operands if isinstance(each, Tensor)]
            if torch.Tag.nondeterministic_seeded in function.tags:
                histories.append((Origin.RANDOM, 0))
            if "empty" in name:
                histories.append((Origin.UNSET, 0))
            if self._passes.is_bw:  # A backward pass: the code trains the model.
                histories.append((Origin.LOADED, 0))
            origins, lengths = zip((Origin.CONSTANT, 0), *histories, strict=True)
            self._record(leaves(args[0] if in_place else result), (max(origins), max(lengths)))
        return result

    def _record(self, outputs: Sequence[object], history: _History) -> None:
        for output in outputs:
            if isinstance(output, Tensor) and output.layout == torch.strided:
                self._histories[output.untyped_storage()] = history

    def _history(self, tensor: Tensor) -> _History:
        known = self._histories.get(tensor.untyped_storage()) if tensor.layout == torch.strided else None
        # Memory that was lent to NumPy cannot be resized, and may have been written to unseen.
        return known if known and (known[1] or tensor.untyped_storage().resizable()) else (Origin.LOADED, 0)
