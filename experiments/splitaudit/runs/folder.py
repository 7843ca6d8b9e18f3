"""The layout of a run's folder, and run.json, which describes it."""

from dataclasses import dataclass
from pathlib import Path

from splitaudit.config.identity import Identity
from splitaudit.config.schema import Config
from splitaudit.evaluation.caveats import Caveated
from splitaudit_core.models.architecture import Architecture
from splitaudit_core.parties import PUBLIC_WEIGHTS, Manifest
from splitaudit_server.records import ServerRecords


class AttackPlan(Caveated):
    id: str
    holds: str  # The attacker's data, in words.
    start_epoch: int | None  # None: it meets the finished victim, frozen.


class RunPlan(Manifest, Caveated):
    file_name = "run.json"
    folder_kind = "a run's folder"

    config: Config
    identity: Identity
    architecture: Architecture
    trains: bool
    observed: bool  # Honest clients use the finished victim, for the guard or an inversion.
    trials: tuple[str, ...]  # Runs within this one, which measure the cost of its defences.
    attacks: tuple[AttackPlan, ...]
    environment: dict[str, str]


@dataclass(frozen=True)
class RunFolder:
    root: Path

    @property
    def server(self) -> Path:
        return self.root / "server"

    @property
    def records(self) -> ServerRecords:
        return ServerRecords(self.server)

    @property
    def scorer(self) -> Path:
        return self.root / "scorer"

    @property
    def results(self) -> Path:
        return self.root / "results.json"

    @property
    def test_set(self) -> Path:
        return self.scorer / "test.safetensors"

    @property
    def public_model(self) -> Path:
        """Exists if the public weights fill the whole model, which an outsider can then use as it is."""
        return self.scorer / PUBLIC_WEIGHTS

    @property
    def predictions(self) -> Path:
        return self.scorer / "predictions.safetensors"

    @property
    def known_predictions(self) -> Path:
        """Those of the victim and the public model, which other runs can use."""
        return self.scorer / "known"

    @property
    def unfinished(self) -> Path:
        """Exists while `prepare` is writing, so that an interrupted one can be told from somebody's own files."""
        return self.root / ".preparing"

    def client(self, index: int) -> Path:
        return self.root / f"client-{index}"

    def attacker(self, attack_id: str) -> Path:
        return self.root / f"attacker-{attack_id}"

    def pending_attacks(self, plan: RunPlan) -> list[AttackPlan]:
        """Those that join the training come first, so that the honest clients can go."""
        pending = [attack for attack in plan.attacks if self.records.queries(attack.id) is None]
        return sorted(pending, key=lambda attack: attack.start_epoch is None)

    def needs_clients(self, plan: RunPlan) -> bool:
        branches = any(attack.start_epoch is not None for attack in self.pending_attacks(plan))
        unobserved = plan.observed and not self.records.calibration.exists()
        return unobserved or (plan.trains and (branches or not self.records.victim.exists()))

    def needs_server(self, plan: RunPlan) -> bool:
        inverted = all(self.records.reconstructions(each.id).exists() for each in plan.config.inversion)
        trained = self.records.victim.exists() and not self.needs_clients(plan)
        return not (trained and inverted) or bool(self.pending_attacks(plan))

    def trial(self, name: str) -> "RunFolder":
        return RunFolder(self.root / "cost" / name)

    def client_groups(self, clients: int, groups: int) -> list[list[Path]]:
        """Dealt out in turn, so that while one group is served the next has work to do."""
        return [
            [self.client(index) for index in range(first, clients, groups)] for first in range(min(groups, clients))
        ]

    def log(self, process: str) -> Path:
        return self.root / "logs" / f"{process}.log"
