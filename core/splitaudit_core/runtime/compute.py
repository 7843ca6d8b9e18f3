"""Where a party computes, in what precision, and on how many threads."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path

import joblib
import torch
from torch import Tensor, nn

from splitaudit_core.errors import InputError
from splitaudit_core.runtime.devices import choose_device
from splitaudit_core.runtime.winograd import WinogradMode
from splitaudit_core.settings import ComputeSettings

MAX_DEFAULT_THREADS = 16
# Repeating a larger machine's result takes its number of threads, so a small one may run more than it has cores.
THREADS_ON_ANY_MACHINE, MAX_THREADS_PER_CORE = 64, 4
GPU_SHARE = 0.25
CPU_INFO = Path("/proc/cpuinfo")
ANY_LAYOUT = ("torch.nn.", "torchvision.", "timm.", "splitaudit_core.", "splitaudit_attacker.")


class Compute:
    def __init__(self, settings: ComputeSettings, place: int = 0) -> None:
        self.device = choose_device(settings.device, place)
        automatic = settings.precision == "auto"
        self.bfloat16 = settings.precision == "bfloat16" or (automatic and _has_bfloat16(self.device))
        self._winograd = automatic and self.device.type == "cpu"

    def fast(self) -> AbstractContextManager[object]:
        """The quickest arithmetic allowed, for forward passes whose last digits do not matter."""
        return torch.autocast(self.device.type, torch.bfloat16) if self.bfloat16 else self.fast_float32()

    def fast_float32(self) -> AbstractContextManager[object]:
        return WinogradMode() if self._winograd else nullcontext()

    def room(self, memory_gb: float) -> float:
        """The bytes that an attack may store. Other parties may share its GPU."""
        if self.device.type != "cuda":
            return memory_gb * 1e9
        return min(memory_gb * 1e9, GPU_SHARE * torch.cuda.get_device_properties(self.device).total_memory)

    def random_state(self) -> Tensor:
        return torch.cuda.get_rng_state(self.device) if self.device.type == "cuda" else torch.get_rng_state()

    def place[ModuleT: nn.Module](self, module: ModuleT) -> ModuleT:
        """Move a module to the device, in the faster memory layout where that is safe."""
        module.to(self.device)
        if self.device.type == "cuda":
            _keep_recurrent_layers_from_cudnn(module)
        # A layer of the user's own may call Tensor.view, which needs the default layout.
        if all(type(layer).__module__.startswith(ANY_LAYOUT) for layer in module.modules()):
            for parameter in module.parameters():
                if parameter.dim() == 4:
                    parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
        return module


@contextmanager
def start_compute(
    settings: ComputeSettings, *, place: int = 0, processes: int = 1, threads: int | None = None
) -> Iterator[Compute]:
    """Take one of `processes` equal shares of the cores. torch's global state is restored afterwards."""
    compute = Compute(settings, place)
    gpus = [compute.device] if compute.device.type == "cuda" else []
    backends = (torch.backends.cuda.matmul, torch.backends.cudnn.conv)  # type: ignore[attr-defined]
    precisions, earlier_threads = [backend.fp32_precision for backend in backends], torch.get_num_threads()
    budget = settings.threads or thread_budget()
    share = threads or max(1, budget // processes)
    _check_threads(share, "--threads" if threads else "compute.threads")
    torch.set_num_threads(share)
    for backend in backends:
        backend.fp32_precision = "ieee"  # TF32 would hide leakage without saying so.
    deterministic, torch.backends.cudnn.deterministic = torch.backends.cudnn.deterministic, True
    try:
        # As the current device, so that no library makes a second context on the first GPU.
        with (
            torch.cuda.device(compute.device) if gpus else nullcontext(),
            torch.random.fork_rng(gpus),
            torch.enable_grad(),
        ):
            yield compute
    finally:
        torch.set_num_threads(earlier_threads)
        torch.backends.cudnn.deterministic = deterministic
        for backend, precision in zip(backends, precisions, strict=True):
            backend.fp32_precision = precision


def check_host(settings: ComputeSettings) -> None:
    """Refuse, before any work, what parties on this host would refuse."""
    choose_device(settings.device)
    _check_threads(settings.threads, "compute.threads")


def _check_threads(threads: int | None, key: str) -> None:
    """Too many are refused rather than capped, since their number changes a result's last digits."""
    cores = joblib.cpu_count()
    if threads and threads > (limit := max(THREADS_ON_ANY_MACHINE, MAX_THREADS_PER_CORE * cores)):
        raise InputError(f"{key} asks for {threads:,} threads, and the limit is {limit} on these {cores} cores")


def thread_budget() -> int:
    return min(torch.get_num_threads(), joblib.cpu_count(), MAX_DEFAULT_THREADS)


def all_finite(*tensors: Tensor) -> bool:
    return math.isfinite(peak(*tensors))


def peak(*tensors: Tensor) -> float:
    """The largest magnitude, or NaN if there is one. Finding it allocates nothing."""
    extremes = [bound.double() for tensor in tensors if tensor.numel() for bound in torch.aminmax(tensor.detach())]
    return float(torch.stack(extremes).abs().max()) if extremes else 0.0


def _keep_recurrent_layers_from_cudnn(module: nn.Module) -> None:
    """Its kernels have no gradient in eval mode and no second derivative, and they use TF32."""
    for layer in module.modules():
        if isinstance(layer, nn.RNNBase):
            layer.register_forward_pre_hook(partial(_use_cudnn, False))
            layer.register_forward_hook(partial(_use_cudnn, torch.backends.cudnn.enabled), always_call=True)


def _use_cudnn(enabled: bool, *_: object) -> None:
    torch.backends.cudnn.enabled = enabled


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return CPU_INFO.exists() and b"avx512_bf16" in CPU_INFO.read_bytes()
