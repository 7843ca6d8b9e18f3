"""The only private names of torch's that this package relies on. torch has no public form of any of them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# torch's notes on "Extending torch" document this class under this path. A TorchFunctionMode would not do: it misses
# backward passes, and the operations within a function.
from torch.utils._python_dispatch import TorchDispatchMode

COMPILED_CHILD = "_orig_mod"  # The name under which torch.compile holds a module, as in the keys of saved weights.
COMPILED_FROM = "_torchdynamo_orig_callable"  # An attribute of a function that torch.compile returned.


@torch.no_grad()
def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """With one operation for each type, where a loop would launch a kernel for each tensor."""
    for dtype in {each.dtype for each in sources}:
        into, alike = ([each for each in tensors if each.dtype == dtype] for tensors in (targets, sources))
        torch._foreach_copy_(into, alike)


class _Dispatch:
    """If a mode's own class defines this method, its first call imports the compiler, which takes seconds."""

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return self.run(function, args, kwargs or {})

    def run(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs)


class OperationMode(_Dispatch, TorchDispatchMode):
    """Within this block, each of torch's basic operations goes through `run`."""
