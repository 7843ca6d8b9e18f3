"""Choosing a party's device, and moving tensors to and from it with few waits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from splitaudit_core.errors import InputError
from splitaudit_core.settings import ComputeSettings

CPU = torch.device("cpu")
CLIENT_PROCESSES_PER_GPU = 4  # Each has a CUDA context of its own, and the GPU serves one context at a time.


def choose_device(name: str, place: int = 0) -> torch.device:
    """Unless `name` has a number, parties take this host's GPUs in turn, by their `place`."""
    gpus = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    if name == "cpu" or (name == "auto" and not gpus):
        return CPU
    number = name.partition(":")[2]
    if int(number or 0) >= gpus:
        raise InputError(f"compute.device is {name}, but torch sees {gpus} CUDA devices on this host")
    return torch.device("cuda", int(number) if number else place % gpus)


def on_this_host(settings: ComputeSettings) -> ComputeSettings:
    """For preparing, scoring and estimates, which may be done on a host without the parties' GPU."""
    try:
        choose_device(settings.device)
    except InputError:
        return settings.model_copy(update={"device": "auto"})
    return settings


def describe(device: torch.device) -> str:
    return f"{torch.cuda.get_device_name(device)} ({device})" if device.type == "cuda" else "cpu"


def client_processes(settings: ComputeSettings, clients: int) -> int:
    """How many to start on this host."""
    wanted = settings.client_processes(clients)
    if settings.clients_per_process or choose_device(settings.device) == CPU:
        return wanted
    return min(wanted, CLIENT_PROCESSES_PER_GPU * (1 if ":" in settings.device else torch.cuda.device_count()))


def moved(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Contiguous and on `device`, by one copy for them all, since the host waits for each copy. They are detached."""
    tensors = [each.detach().contiguous() for each in tensors]
    if all(each.device == device for each in tensors):
        return tensors
    # The widest types come first, so that each begins at a multiple of its own size.
    order = sorted(range(len(tensors)), key=lambda index: -tensors[index].element_size())
    parts = [tensors[index].as_strided((tensors[index].numel(),), (1,)).view(torch.uint8) for index in order]
    arrived = dict(zip(order, torch.cat(parts).to(device).split([len(part) for part in parts]), strict=True))
    return [arrived[index].view(each.dtype).view(each.shape) for index, each in enumerate(tensors)]
