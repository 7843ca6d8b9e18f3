"""The values inside nested arguments and results."""

from collections import OrderedDict, defaultdict, deque
from typing import Any

import torch
from torch.fx.immutable_collections import immutable_dict, immutable_list

# Run folders record a digest that depends on exactly which types are opened.
SEQUENCES = {tuple, list, deque, immutable_list, torch.Size}
MAPPINGS = {dict, OrderedDict, defaultdict, immutable_dict}


def leaves(value: Any) -> list[Any]:
    """In order. Unlike in `torch.fx.node.map_aggregate`, a slice is one value."""
    kind = type(value)
    if kind in MAPPINGS:
        value = value.values()
    elif kind not in SEQUENCES and not _is_named_tuple(kind):
        return [value]
    return [leaf for each in value for leaf in leaves(each)]


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and (hasattr(kind, "_fields") or kind.__module__ == "torch.return_types")
