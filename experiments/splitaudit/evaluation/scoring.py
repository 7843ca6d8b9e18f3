"""The scorer: the only party that sees the victim, the surrogates and the test set together."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from splitaudit.evaluation.caveats import Caveat, failure
from splitaudit.evaluation.inversion import score_inversions
from splitaudit.evaluation.predictions import Predictions, Predictor
from splitaudit.evaluation.results import Absence, AttackResult, GuardResult, Results, VictimResult
from splitaudit.evaluation.transfer import Transfer, TransferResult
from splitaudit.runs.folder import AttackPlan, RunFolder, RunPlan
from splitaudit_attacker.attacks import Attack
from splitaudit_attacker.malicious import attack_failure, attack_report
from splitaudit_core.data.stored import LabelledSet
from splitaudit_core.defences.base import screening_of
from splitaudit_core.errors import InputError, RunError, memory_errors_as
from splitaudit_core.models.weights.files import some
from splitaudit_core.models.weights.loading import load_weights
from splitaudit_core.parties import SURROGATE
from splitaudit_core.runtime.compute import Compute, start_compute
from splitaudit_core.runtime.devices import describe, on_this_host
from splitaudit_core.runtime.dropout import without_dropout
from splitaudit_core.runtime.files import read_tensors, write_bytes
from splitaudit_core.runtime.metrics import METRICS, MetricsLogger
from splitaudit_server.records import GuardReport, attack_session

DECOY_MARGIN = 0.02  # In fidelity.


@memory_errors_as(RunError, "scoring")
def score_run(run: RunFolder, plan: RunPlan) -> Results:
    with start_compute(on_this_host(plan.config.compute)) as compute:
        scorer = _Scorer(run, plan, compute)
        attacks = [scorer.attack(*each) for each in zip(plan.attacks, plan.config.attack, strict=True)]
        inversions = score_inversions(run, plan, scorer.test)
    scorer.predictions.write(run)
    absences, devices = _absences(run), run.records.devices()
    results = Results(
        noun=plan.architecture.modality.noun,
        mode=plan.config.training.mode,
        server_layers=plan.architecture.server_layers,
        predictions=plan.config.server.predictions,
        victim=scorer.victim,
        attacks=attacks,
        inversions=inversions,
        defences=[defence.model_dump(mode="json") for defence in plan.config.defence],
        guard=_guard_result(run, plan),
        absences=absences,
        devices=devices | {run.scorer.name: [describe(compute.device)]},
        caveats=[
            *plan.caveats,
            *scorer.victim.unlearned("the victim"),
            *_left_on_cpu(devices),
            *(
                Caveat(text=f"{each.session} went on without {each.client} for {len(each.epochs)} epochs", blocks=False)
                for each in absences
            ),
        ],
    )
    _gather_metrics(run)
    results.caveats += results.false_alarms
    return results


class _Scorer:
    def __init__(self, run: RunFolder, plan: RunPlan, compute: Compute) -> None:
        self._run, self._plan, self._compute = run, plan, compute
        self.test = LabelledSet.read(run.test_set, compute.device)
        self._predictor = predictor = Predictor(run, plan.architecture, self.test, compute, cache=bool(plan.attacks))
        public = predictor.predict_once(run.public_model, "the public model") if run.public_model.exists() else None
        victim = predictor.predict_once(run.records.victim, "the victim")
        self.predictions = Predictions(self.test.labels, victim, public)
        self._task = plan.architecture.task
        self._lopsided = self._task.is_lopsided(self.test.labels)
        self.victim = self._victim(self.predictions.victim, self._publish(run.records.victim, "victim.safetensors"))

    def _victim(self, labels: Tensor, weights: str) -> VictimResult:
        truth, score = self.test.labels, self._task.score
        commonest = torch.full_like(truth, int(truth.mode().values))
        return VictimResult(
            accuracy=score(labels, truth),
            majority_class=score(commonest, truth),
            balanced_accuracy=self._balanced(labels, truth),
            balanced_chance=self._balanced(commonest, truth),
            test_images=len(truth),
            weights=weights,
        )

    def _balanced(self, labels: Tensor, reference: Tensor) -> float | None:
        varied = len(reference.unique()) > 1  # Else a mean over its classes is the plain figure again.
        return self._task.score(labels, reference, balanced=True) if self._lopsided and varied else None

    def attack(self, plan: AttackPlan, attack: Attack) -> AttackResult:
        try:
            if (queries := self._run.records.queries(plan.id)) is None:
                raise RunError(attack_failure(self._run.attacker(plan.id)) or "it has not run to its end")
            figures, caveats = self._measure(plan, attack)
            figures |= {"status": "done", "queries": queries}
        except (InputError, RunError, OSError) as error:
            figures, caveats = {"status": "failed", "error": str(error)}, [failure(plan.id, error)]
        known = plan.model_dump(include={"id", "holds", "start_epoch"})
        return AttackResult(name=attack.name, caveats=[*plan.caveats, *caveats], **known, **figures)

    def _measure(self, plan: AttackPlan, attack: Attack) -> tuple[dict[str, Any], list[Caveat]]:
        folder, variant, caveats = self._run.attacker(plan.id), attack.surrogate, []
        victim_labels, victim_file = self.predictions.victim, self.victim.weights
        if plan.start_epoch is not None:
            poisoned, title = self._run.records.poisoned_victim(plan.id), f"the victim of {plan.id}"
            victim_labels = self._predictor.predict(poisoned, title)
            victim_file = self._publish(poisoned, f"victim-{plan.id}.safetensors")
            caveats = list(self._victim(victim_labels, victim_file).unlearned(title))
        labels = self._predictor.predict(folder / SURROGATE, plan.id, variant)
        self.predictions.surrogates[plan.id], self.predictions.victims[plan.id] = labels, victim_labels
        report, session = attack_report(folder), attack_session(plan.id, live=plan.start_epoch is not None)
        guard = self._run.records.guard_reports().get(session, GuardReport())
        if attack.fits and len(labels.unique()) == 1 and not labels.equal(victim_labels) and not guard.suspect:
            text = f"the surrogate of {plan.id} names one class for every input: its fit may have failed"
            caveats.append(Caveat(text=text))
        caveats += [Caveat(text=f"{plan.id} {warning}") for warning in report.warnings]
        if plan.start_epoch is None and report.details.get("decoy_share") == 1:
            caveats += self._short_of_decoy(plan.id, labels)
        figures = {
            "accuracy": self._task.score(labels, self.test.labels),
            "fidelity": self._task.score(labels, victim_labels),
            "balanced_accuracy": self._balanced(labels, self.test.labels),
            "balanced_fidelity": self._balanced(labels, victim_labels),
            "victim_accuracy": self._task.score(victim_labels, self.test.labels),
            **report.model_dump(exclude={"warnings"}),
            "surrogate": f"{folder.name}/{SURROGATE}",
            "victim": victim_file,
            "flags": [flag for flag in guard.flags if flag.client.startswith(f"{folder.name}/")],
            "transfer": self._transfer(self._predictor.model(variant).whole, victim_labels, victim_file),
        }
        return figures, caveats

    def _short_of_decoy(self, attack_id: str, copy: Tensor) -> list[Caveat]:
        """No control has a decoy, but the scorer can tell how good a copy of one must be."""
        if any(each.on_server and not each.has_decoy for each in self._plan.config.defence):
            return []  # Those defences may be why.
        decoy = self._predictor.predict_by_decoy(self._run.records.victim)
        reached, possible = (self._task.score(each, self.predictions.victim) for each in (copy, decoy))
        text = f"{attack_id} failed to copy the decoy, which has {possible:.1%} fidelity, so an attacker may do better"
        return [Caveat(text=text)] * (reached < possible - DECOY_MARGIN)

    def _transfer(self, surrogate: nn.Module, victim_labels: Tensor, victim_file: str) -> TransferResult | None:
        settings, right = self._plan.config.transfer, victim_labels == self.test.labels
        if settings is None or not right.any():
            return None
        transfer = Transfer(settings, self.test[right], self._plan.architecture)
        with without_dropout():
            examples = transfer.craft(surrogate, self._compute, MetricsLogger(self._run.scorer))
            victim = self._predictor.model("same").whole
            load_weights(victim, read_tensors(self._run.root / victim_file), victim_file)
            return transfer.score(victim, examples)

    def _publish(self, source: Path, name: str) -> str:
        write_bytes(self._run.root / name, source.read_bytes())
        return name


def _guard_result(run: RunFolder, plan: RunPlan) -> GuardResult | None:
    if not screening_of(plan.config.defence):
        return None
    honest, reports = (
        {run.client(index).name for index in range(plan.config.training.clients)},
        run.records.guard_reports(),
    )
    return GuardResult(
        batches=sum(report.screened.get(client, 0) for report in reports.values() for client in honest),
        suspect_batches=sum(report.suspect.get(client, 0) for report in reports.values() for client in honest),
        false_alarms=[flag for report in reports.values() for flag in report.flags if flag.client in honest],
    )


def _absences(run: RunFolder) -> list[Absence]:
    missed: dict[tuple[str, str], list[int]] = {}
    for session, epochs in run.records.absences().items():
        for epoch, clients in sorted(epochs.items()):
            for client in clients:
                missed.setdefault((session, client), []).append(epoch + 1)
    return [Absence(client=client, session=session, epochs=epochs) for (session, client), epochs in missed.items()]


def _left_on_cpu(devices: dict[str, list[str]]) -> list[Caveat]:
    on_cpu = [party for party, used in devices.items() if "cpu" in used]
    if not on_cpu or all(used == ["cpu"] for used in devices.values()):
        return []
    return [Caveat(text=f"part of the run had a GPU, but {some(on_cpu)} computed on the CPU", blocks=False)]


def _gather_metrics(run: RunFolder) -> None:
    lines = [
        json.dumps({"party": path.parent.name, **metrics}) + "\n"
        for path in sorted(run.root.glob(f"*/{METRICS}"))
        for metrics in MetricsLogger(path.parent).recorded()
    ]
    write_bytes(run.root / METRICS, "".join(lines).encode())
