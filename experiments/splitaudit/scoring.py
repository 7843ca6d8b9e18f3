"""The scorer: the only party that sees the victim, the surrogates and the test set together."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from splitaudit.results import AttackResult, Results, VictimResult
from splitaudit.runs import AttackPlan, RunFolder, RunPlan
from splitaudit_attacker.malicious import attack_seconds
from splitaudit_core.data.images import ImageSet, normalise
from splitaudit_core.engine import Engine, all_finite, start_engine
from splitaudit_core.errors import InputError, RunError
from splitaudit_core.files import Weights, read_tensors, write_bytes, write_json
from splitaudit_core.journal import METRICS, Journal
from splitaudit_core.models.architecture import build_split
from splitaudit_core.models.weights import load_weights
from splitaudit_core.parties import SURROGATE
from splitaudit_core.seeds import seed_layers

BATCH = 128
LEARNED_MARGIN = 0.05


def score_run(run: RunFolder, failures: Mapping[str, str] | None = None) -> Results:
    """Write results.json. `failures` gives the reason, by id, for attacks known to have failed."""
    plan = RunPlan.read(run.root)
    if not run.records.victim.exists():
        raise InputError(f"{run.root} has no trained victim yet: run its server and clients first")
    with start_engine(plan.config.compute) as engine:
        scorer = _Scorer(run, plan, engine)
        attacks = [
            scorer.attack(attack, entry.name, (failures or {}).get(attack.id))
            for attack, entry in zip(plan.attacks, plan.config.attack, strict=True)
        ]
    results = Results(
        mode=plan.config.training.mode,
        server_layers=plan.architecture.server_layers,
        victim=scorer.victim,
        attacks=attacks,
        warnings=[*plan.warnings, *scorer.warnings, *_doubts(scorer.victim, attacks)],
    )
    _gather_metrics(run)
    write_json(run.results, results.model_dump(mode="json"))
    return results


class _Scorer:
    def __init__(self, run: RunFolder, plan: RunPlan, engine: Engine) -> None:
        self._run, self._images, self._journal = run, plan.architecture.images, Journal(run.scorer)
        self._test = ImageSet.read(run.test_set, engine.device)
        self._model = build_split(plan.architecture, run.scorer)
        engine.place(self._model.whole).eval()
        self.warnings: list[str] = []
        self._encoded_by: Weights = {}
        self._activations: list[Tensor] = []
        self._victim_labels = self._predict(run.records.victim, "the victim")
        self.victim = VictimResult(
            accuracy=_share(self._victim_labels, self._test.labels),
            majority_class=int(self._test.labels.bincount().max()) / len(self._test),
            test_images=len(self._test),
            weights=self._publish(run.records.victim, "victim.safetensors"),
        )

    def attack(self, plan: AttackPlan, name: str, failure: str | None) -> AttackResult:
        result = AttackResult(id=plan.id, name=name, status="failed", holds=plan.holds, start_epoch=plan.start_epoch)
        folder, queries = self._run.attacker(plan.id), self._run.records.queries(plan.id)
        if queries is None:
            return result.model_copy(update={"error": failure or "it has not run to its end"})
        victim_labels, victim_file = self._victim_labels, self.victim.weights
        try:
            if plan.start_epoch is not None:
                poisoned = self._run.records.poisoned_victim(plan.id)
                victim_labels = self._predict(poisoned, f"the victim of {plan.id}")
                victim_file = self._publish(poisoned, f"victim-{plan.id}.safetensors")
            labels, seconds = self._predict(folder / SURROGATE, plan.id), attack_seconds(folder)
        except (InputError, RunError, OSError) as error:
            return result.model_copy(update={"error": str(error)})
        if len(labels.unique()) == 1:
            self.warnings.append(f"the surrogate of {plan.id} names one class for every image: its fit may have failed")
        figures = {
            "status": "done",
            "accuracy": _share(labels, self._test.labels),
            "fidelity": _share(labels, victim_labels),
            "victim_accuracy": _share(victim_labels, self._test.labels),
            "queries": queries,
            "seconds": round(seconds, 2),
            "surrogate": f"{folder.name}/{SURROGATE}",
            "victim": victim_file,
        }
        return result.model_copy(update=figures)

    @torch.no_grad()
    def _predict(self, weights: Path, title: str) -> Tensor:
        load_weights(self._model.whole, read_tensors(weights), weights)
        seed_layers("scoring")
        client = self._model.client.state_dict()
        # Most surrogates keep their victim's client half, which is most of the work.
        reusable = all(
            name in self._encoded_by and value.equal(self._encoded_by[name]) for name, value in client.items()
        )
        if not reusable:
            self._encoded_by, self._activations = {}, []
        labels = []
        for index, start in enumerate(self._journal.track(f"scoring {title}", len(self._test), BATCH)):
            if not reusable:
                inputs = normalise(self._test.pixels[start : start + BATCH], self._images)
                self._activations.append(self._model.client(inputs))
            logits = self._model.server(self._activations[index].clone())
            if not all_finite(logits):
                raise RunError(f"{title} has diverged: it gives NaN or infinity on test images")
            labels.append(logits.argmax(1))
        self._encoded_by = {name: value.clone() for name, value in client.items()}
        return torch.cat(labels)

    def _publish(self, source: Path, name: str) -> str:
        write_bytes(self._run.root / name, source.read_bytes())
        return name


def _share(labels: Tensor, reference: Tensor) -> float:
    return int((labels == reference).sum()) / len(labels)


def _doubts(victim: VictimResult, attacks: list[AttackResult]) -> Iterator[str]:
    """Reasons why a low fidelity here would not show that the cut is safe."""
    accuracies = {"the victim": victim.accuracy}
    accuracies |= {
        f"the victim of {a.id}": a.victim_accuracy
        for a in attacks
        if a.victim_accuracy is not None and a.start_epoch is not None
    }
    for title, accuracy in accuracies.items():
        if accuracy < victim.majority_class + LEARNED_MARGIN * (1 - victim.majority_class):
            yield (
                f"{title} scores {accuracy:.1%}, and always naming one class scores {victim.majority_class:.1%}. "
                "It has learned next to nothing, so fidelity to it says nothing about a trained model"
            )
    for attack in attacks:
        if attack.status == "failed":
            yield f"{attack.id} failed, which is no sign of safety: {attack.error}"


def _gather_metrics(run: RunFolder) -> None:
    lines = [
        json.dumps({"party": path.parent.name, **json.loads(line)}) + "\n"
        for path in sorted(run.root.glob(f"*/{METRICS}"))
        for line in path.read_text(encoding="utf-8").splitlines()
    ]
    write_bytes(run.root / METRICS, "".join(lines).encode())
