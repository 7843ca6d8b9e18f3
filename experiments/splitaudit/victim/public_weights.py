"""The weights that a model was fine-tuned from, which anybody can download."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

from splitaudit.config.schema import HUB
from splitaudit_core.errors import InputError
from splitaudit_core.models.cutting.halves import ADDED
from splitaudit_core.models.cutting.split import SplitModel
from splitaudit_core.models.weights.loading import read_weights, without_wrappers
from splitaudit_core.runtime.compute import all_finite
from splitaudit_core.runtime.files import Weights

KEY = "model.public_weights"
HUB_FILE = "model.safetensors"
LEAST_USED = 0.5  # Of the file's numbers, or of the model's. A head for 1,000 classes can be a large part of a file.


def read_public_weights(source: str, model: SplitModel) -> Weights:
    """The tensors that the model has a place for. Its other layers, such as a new head, start afresh."""
    own = model.whole.state_dict()
    found = without_wrappers(read_weights(weights_file(source, KEY)), model.whole)
    misfits = {name.rpartition(".")[0] for name in own.keys() & found.keys() if own[name].shape != found[name].shape}
    # A layer starts afresh as a whole: a bias means nothing beside other weights.
    public = {
        name: found[name].to(value.dtype)
        for name, value in own.items()
        if name in found and name.rpartition(".")[0] not in misfits
    }
    wanted = {name: value for name, value in own.items() if not name.startswith(ADDED)}
    if _numbers(public) < LEAST_USED * min(_numbers(found), _numbers(wanted)) or not public:
        lacking = next(name for name in wanted if name not in public)
        raise InputError(
            f"{KEY}: {source} does not fit the model: it fills only {_numbers(public) / _numbers(wanted):.0%} of it, "
            f"and has nothing of the name and shape of {lacking}. Save those weights under the model's own names"
        )
    if not all_finite(*public.values()):
        raise InputError(f"{KEY}: {source} holds NaN or infinity")
    return public


def fills(public: Weights, model: SplitModel) -> bool:
    """Whether they are a whole model, and not only a start for one."""
    return all(name in public or name.endswith("num_batches_tracked") for name in model.whole.state_dict())


def _numbers(weights: Weights) -> int:
    return sum(value.numel() for value in weights.values())


def weights_file(source: str, key: str) -> Path:
    if not source.startswith(HUB):
        return Path(source)
    if (folder := Path(name := source.removeprefix(HUB))).is_absolute():
        return folder / HUB_FILE
    if not find_spec("huggingface_hub"):
        raise InputError(f"{key}: {source} needs splitaudit's extra, as in pip install '.[hf]'")
    try:
        return _download(name)
    except Exception as error:  # Its HTTP client's errors share no base class with its own.
        raise InputError(f"{key}: cannot download {HUB_FILE} of {name}: {str(error).strip().splitlines()[0]}") from None


@cache
def _download(name: str) -> Path:
    """Once, since an audit reads the file for every run, and must not then depend on the network."""
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(name, HUB_FILE))
