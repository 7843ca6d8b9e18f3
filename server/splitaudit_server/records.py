"""What the server leaves in its folder for the launcher and the scorer."""

import json
from pathlib import Path

from splitaudit_core.files import write_json

STOPPED = "the server has stopped"  # What waiting clients are told, and then log.


class ServerRecords:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.address = folder / "address"
        self.victim = folder / "victim.safetensors"

    def poisoned_victim(self, attack_id: str) -> Path:
        return self._folder / "attacks" / f"{attack_id}.safetensors"

    def queries(self, attack_id: str) -> int | None:
        """The server's own count for an attack that completed, else None."""
        path = self._completion(attack_id)
        return json.loads(path.read_bytes())["queries"] if path.exists() else None

    def record_completion(self, attack_id: str, queries: int) -> None:
        write_json(self._completion(attack_id), {"queries": queries})

    def _completion(self, attack_id: str) -> Path:
        return self._folder / "attacks" / f"{attack_id}.json"
