"""Stopping a model that outgrows the machine, before the system kills the process."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from splitaudit_core.models.torch_internals import OperationMode
from splitaudit_core.runtime.memory import require_memory

LARGE = 2**25  # Bytes. Asking the system about smaller tensors would take longer than making them.


class WeighedOperations(OperationMode):
    """Within this block, each large result must leave room for another: the next layer's, or its own first values."""

    def __init__(self, what: str, remedy: str) -> None:
        super().__init__()
        self._what, self._remedy = what, remedy

    def run(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = function(*args, **kwargs)
        is_new = isinstance(result, Tensor) and result.is_cpu and not function.is_view
        if is_new and (size := result.numel() * result.element_size()) > LARGE:
            require_memory(size, f"the next step of {self._what}", self._remedy)
        return result
