"""What the server leaves in its folder for the launcher and the scorer."""

import json
from collections.abc import Collection
from pathlib import Path

from pydantic import BaseModel, TypeAdapter

from splitaudit_core.runtime.files import write_bytes, write_json
from splitaudit_core.runtime.metrics import MetricsLogger

STOPPED = "the server has stopped"  # What waiting clients are told, and then log.

_ABSENCES = TypeAdapter(dict[str, dict[int, list[str]]])


class Flag(BaseModel):
    """A client that the guard took for an attacker."""

    client: str
    session: str
    queries: int  # That it had sent, the last batch included.
    reasons: list[str]


class GuardReport(BaseModel):
    """One session. The counts are of batches, by client."""

    screened: dict[str, int] = {}
    suspect: dict[str, int] = {}
    flags: list[Flag] = []


class InversionReport(BaseModel):
    batches: list[tuple[int, int]] = []  # The step and the client of each that was inverted.
    seconds: float | None = None
    error: str | None = None


_GUARD_REPORTS = TypeAdapter(dict[str, GuardReport])


def attack_session(attack_id: str, *, live: bool) -> str:
    return f"training with {attack_id}" if live else f"frozen for {attack_id}"


class ServerRecords:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.address = folder / "address"
        self.victim = folder / "victim.safetensors"
        self.calibration = folder / "calibration.safetensors"  # Exists once honest clients have been observed.
        self._absences, self._guard = folder / "absences.json", folder / "guard.json"
        self._devices = MetricsLogger(folder, "devices.jsonl")

    def poisoned_victim(self, attack_id: str) -> Path:
        return self._folder / "attacks" / f"{attack_id}.safetensors"

    def queries(self, attack_id: str) -> int | None:
        """The server's own count for an attack that completed, else None."""
        path = self._completion(attack_id)
        return json.loads(path.read_bytes())["queries"] if path.exists() else None

    def record_completion(self, attack_id: str, queries: int) -> None:
        write_json(self._completion(attack_id), {"queries": queries})

    def reopen(self, attack_ids: Collection[str], inversion_ids: Collection[str]) -> None:
        """Forget that these were completed, so that they run again."""
        for path in (*map(self._completion, attack_ids), *map(self.reconstructions, inversion_ids)):
            path.unlink(missing_ok=True)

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

    def devices(self) -> dict[str, list[str]]:
        """What each party has computed on, by its own account."""
        devices: dict[str, list[str]] = {}
        for party, device in dict.fromkeys(
            (str(each["party"]), str(each["device"])) for each in self._devices.recorded()
        ):
            devices.setdefault(party, []).append(device)
        return devices

    def record_device(self, party: str, device: str) -> None:
        self._devices.record(party=party, device="".join(filter(str.isprintable, device)))

    def guard_reports(self) -> dict[str, GuardReport]:
        """By session."""
        return _GUARD_REPORTS.validate_json(self._guard.read_bytes()) if self._guard.exists() else {}

    def record_guard(self, session: str, report: GuardReport) -> None:
        write_bytes(self._guard, _GUARD_REPORTS.dump_json(self.guard_reports() | {session: report}, indent=2))

    def capture(self, epoch: int | None) -> Path:
        return self._folder / "captures" / f"{'finished' if epoch is None else f'epoch-{epoch}'}.safetensors"

    def own_data(self, inversion_id: str) -> Path:
        return self._folder / "inversions" / inversion_id / "images.safetensors"

    def reconstructions(self, inversion_id: str) -> Path:
        """Exists once the inversion is complete."""
        return self._folder / "inversions" / inversion_id / "reconstructions.safetensors"

    def inversion(self, inversion_id: str) -> InversionReport:
        path = self._inversion(inversion_id)
        return InversionReport.model_validate_json(path.read_bytes()) if path.exists() else InversionReport()

    def record_inversion(self, inversion_id: str, report: InversionReport) -> None:
        write_json(self._inversion(inversion_id), report.model_dump())

    def _inversion(self, inversion_id: str) -> Path:
        return self._folder / "inversions" / inversion_id / "report.json"

    def _completion(self, attack_id: str) -> Path:
        return self._folder / "attacks" / f"{attack_id}.json"
