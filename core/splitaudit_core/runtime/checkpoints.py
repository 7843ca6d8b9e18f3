"""One party's saved state at epoch boundaries."""

from collections.abc import Collection, Mapping
from pathlib import Path

from splitaudit_core.runtime.files import Weights, read_tensors, write_tensors


class Checkpoints:
    """The checkpoints of one session, each named by the number of epochs finished."""

    def __init__(self, party_folder: Path, session: str) -> None:
        self._folder = party_folder / "checkpoints" / session

    def epochs(self) -> list[int]:
        return sorted(int(path.stem.removeprefix("epoch-")) for path in self._folder.glob("epoch-*.safetensors"))

    def save(self, epoch: int, sections: Mapping[str, Weights], *, keep: Collection[int]) -> None:
        """Write this epoch's checkpoint, then delete those of all other epochs but `keep`."""
        tensors = {f"{section}/{name}": value for section, part in sections.items() for name, value in part.items()}
        write_tensors(self._path(epoch), tensors)
        for stale in set(self.epochs()) - {epoch, *keep}:
            self._path(stale).unlink()

    def load(self, epoch: int, section: str) -> Weights:
        prefix = f"{section}/"
        tensors = read_tensors(self._path(epoch))
        return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}

    def _path(self, epoch: int) -> Path:
        return self._folder / f"epoch-{epoch:04d}.safetensors"
