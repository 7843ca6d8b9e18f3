"""What the server leaves in its folder for the launcher and the scorer."""

import json
from collections.abc import Collection
from pathlib import Path

from pydantic import TypeAdapter

from splitaudit_core.files import write_json

STOPPED = "the server has stopped"  # What waiting clients are told, and then log.

_ABSENCES = TypeAdapter(dict[str, dict[int, list[str]]])


class ServerRecords:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.address = folder / "address"
        self.victim = folder / "victim.safetensors"
        self._absences = folder / "absences.json"

    def poisoned_victim(self, attack_id: str) -> Path:
        return self._folder / "attacks" / f"{attack_id}.safetensors"

    def queries(self, attack_id: str) -> int | None:
        """The server's own count for an attack that completed, else None."""
        path = self._completion(attack_id)
        return json.loads(path.read_bytes())["queries"] if path.exists() else None

    def record_completion(self, attack_id: str, queries: int) -> None:
        write_json(self._completion(attack_id), {"queries": queries})

    def dropped(self, attack_id: str) -> Path:
        """Exists once the server that is running has given up on an attack."""
        return self._folder / f"dropped-{attack_id}"

    def absences(self) -> dict[str, dict[int, list[str]]]:
        """The honest clients that missed a sync, by session and epoch."""
        return _ABSENCES.validate_json(self._absences.read_bytes()) if self._absences.exists() else {}

    def record_absences(self, session: str, epoch: int, clients: Collection[str]) -> None:
        """An epoch that is trained again replaces its earlier record."""
        absences = self.absences()
        if absences.setdefault(session, {}).pop(epoch, None) or clients:
            absences[session] |= {epoch: sorted(clients)} if clients else {}
            write_json(self._absences, absences)

    def _completion(self, attack_id: str) -> Path:
        return self._folder / "attacks" / f"{attack_id}.json"
