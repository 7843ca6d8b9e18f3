"""The scorer: the only party that sees the victim, the surrogates and the test set together."""

import json
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from splitaudit.reconstruction import score_inversion
from splitaudit.results import Absence, AttackResult, GuardResult, Results, VictimResult, unlearned
from splitaudit.runs import AttackPlan, RunFolder, RunPlan
from splitaudit.transfer import Transfer, TransferResult
from splitaudit_attacker.attacks import Attack
from splitaudit_attacker.malicious import attack_failure, attack_report
from splitaudit_core.data.images import ImageSet, normalise
from splitaudit_core.defences import find
from splitaudit_core.defences.answers import Guard
from splitaudit_core.engine import Engine, all_finite, start_engine
from splitaudit_core.errors import InputError, RunError
from splitaudit_core.files import Weights, read_tensors, write_bytes
from splitaudit_core.journal import METRICS, Journal
from splitaudit_core.models.architecture import build_split
from splitaudit_core.models.split import SplitModel
from splitaudit_core.models.vgg import Variant
from splitaudit_core.models.weights import load_weights
from splitaudit_core.parties import SURROGATE
from splitaudit_core.seeds import seed_layers
from splitaudit_server.records import GuardReport, attack_session

BATCH = 128
MAX_CACHE_BYTES = 10**9


def score_run(run: RunFolder, plan: RunPlan) -> Results:
    with start_engine(plan.config.compute) as engine:
        scorer = _Scorer(run, plan, engine)
        attacks = [scorer.attack(*each) for each in zip(plan.attacks, plan.config.attack, strict=True)]
        inversions = [score_inversion(run, plan, each, scorer.test) for each in plan.config.inversion]
    absences = _absences(run)
    results = Results(
        mode=plan.config.training.mode,
        server_layers=plan.architecture.server_layers,
        predictions=plan.config.server.predictions,
        victim=scorer.victim,
        attacks=attacks,
        inversions=inversions,
        defences=[defence.model_dump(mode="json") for defence in plan.config.defence],
        guard=_guard_result(run, plan),
        absences=absences,
        warnings=[
            *plan.warnings,
            *unlearned("the victim", scorer.victim.accuracy, scorer.victim.majority_class),
            *(f"{each.session} went on without {each.client} for {len(each.epochs)} epochs" for each in absences),
            *(warning for attack in attacks for warning in attack.warnings),
            *(warning for inversion in inversions for warning in inversion.warnings),
        ],
    )
    _gather_metrics(run)
    results.warnings += results.false_alarms
    return results


class _Scorer:
    def __init__(self, run: RunFolder, plan: RunPlan, engine: Engine) -> None:
        self._run, self._images, self._journal = run, plan.architecture.images, Journal(run.scorer)
        self._plan, self._engine = plan, engine
        self.test = ImageSet.read(run.test_set, engine.device)
        self._model = cache(self._build)
        self._encoded_by: Weights = {}
        self._activations: list[Tensor] = []
        self._victim_labels = self._predict(run.records.victim, "the victim")
        self.victim = VictimResult(
            accuracy=_share(self._victim_labels, self.test.labels),
            majority_class=int(self.test.labels.bincount().max()) / len(self.test),
            test_images=len(self.test),
            weights=self._publish(run.records.victim, "victim.safetensors"),
        )

    def _build(self, variant: Variant) -> SplitModel:
        model = build_split(self._plan.architecture, self._run.scorer, self._engine, variant)
        model.whole.eval().requires_grad_(False)
        return model

    def attack(self, plan: AttackPlan, attack: Attack) -> AttackResult:
        try:
            if (queries := self._run.records.queries(plan.id)) is None:
                raise RunError(attack_failure(self._run.attacker(plan.id)) or "it has not run to its end")
            figures, warnings = self._measure(plan, attack.surrogate)
            figures |= {"status": "done", "queries": queries, "doubts": warnings}
        except (InputError, RunError, OSError) as error:
            figures = {"status": "failed", "error": str(error)}
            warnings = [f"{plan.id} failed, which is no sign of safety: {error}"]
        known = plan.model_dump(exclude={"warnings"})
        return AttackResult(name=attack.name, warnings=[*plan.warnings, *warnings], **known, **figures)

    def _measure(self, plan: AttackPlan, variant: Variant) -> tuple[dict[str, Any], list[str]]:
        folder, warnings = self._run.attacker(plan.id), []
        victim_labels, victim_file = self._victim_labels, self.victim.weights
        if plan.start_epoch is not None:
            poisoned, title = self._run.records.poisoned_victim(plan.id), f"the victim of {plan.id}"
            victim_labels = self._predict(poisoned, title)
            victim_file = self._publish(poisoned, f"victim-{plan.id}.safetensors")
            warnings = list(unlearned(title, _share(victim_labels, self.test.labels), self.victim.majority_class))
        labels = self._predict(folder / SURROGATE, plan.id, variant)
        report, session = attack_report(folder), attack_session(plan.id, live=plan.start_epoch is not None)
        guard = self._run.records.guard_reports().get(session, GuardReport())
        if len(labels.unique()) == 1 and not guard.suspect:
            warnings.append(f"the surrogate of {plan.id} names one class for every image: its fit may have failed")
        warnings += [f"{plan.id} {warning}" for warning in report.warnings]
        figures = {
            "accuracy": _share(labels, self.test.labels),
            "fidelity": _share(labels, victim_labels),
            "victim_accuracy": _share(victim_labels, self.test.labels),
            **report.model_dump(exclude={"warnings"}),
            "surrogate": f"{folder.name}/{SURROGATE}",
            "victim": victim_file,
            "flags": [flag for flag in guard.flags if flag.client.startswith(f"{folder.name}/")],
        }
        return figures | {
            "transfer": self._transfer(self._model(variant).whole, victim_labels, self._run.root / victim_file)
        }, warnings

    def _transfer(self, surrogate: nn.Module, victim_labels: Tensor, victim: Path) -> TransferResult | None:
        settings, right = self._plan.config.transfer, victim_labels == self.test.labels
        if settings is None or not right.any():
            return None
        transfer = Transfer(settings, self.test[right], self._plan.architecture)
        examples = transfer.craft(surrogate, self._engine, self._journal)
        load_weights(model := self._model("same").whole, read_tensors(victim), victim)
        return transfer.score(model, examples)

    @torch.no_grad()
    def _predict(self, weights: Path, title: str, variant: Variant = "same") -> Tensor:
        load_weights((model := self._model(variant)).whole, read_tensors(weights), weights)
        seed_layers("scoring")
        client = model.client.state_dict()
        # Most surrogates keep their victim's client half, which is most of the work.
        reusable = all(
            name in self._encoded_by and value.equal(self._encoded_by[name]) for name, value in client.items()
        )
        if not reusable:
            self._encoded_by, self._activations = {}, []
        labels = []
        for index, start in enumerate(self._journal.track(f"scoring {title}", len(self.test), BATCH)):
            if index < len(self._activations):
                activations = self._activations[index]
            else:
                activations = self._forward(
                    model.client, normalise(self.test.pixels[start : start + BATCH], self._images)
                )
                if index == len(self._activations) and (index + 1) * activations.nbytes <= MAX_CACHE_BYTES:
                    self._activations.append(activations)
            logits = self._forward(model.server, activations.clone())
            if not all_finite(logits):
                raise RunError(f"{title} has diverged: it gives NaN or infinity on test images")
            labels.append(logits.argmax(1))
        self._encoded_by = {name: value.clone() for name, value in client.items()}
        return torch.cat(labels)

    def _forward(self, half: nn.Module, inputs: Tensor) -> Tensor:
        with self._engine.fast_float32():
            return half(inputs)

    def _publish(self, source: Path, name: str) -> str:
        write_bytes(self._run.root / name, source.read_bytes())
        return name


def _share(labels: Tensor, reference: Tensor) -> float:
    return int((labels == reference).sum()) / len(labels)


def _guard_result(run: RunFolder, plan: RunPlan) -> GuardResult | None:
    if not find(Guard, plan.config.defence):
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


def _gather_metrics(run: RunFolder) -> None:
    lines = [
        json.dumps({"party": path.parent.name, **metrics}) + "\n"
        for path in sorted(run.root.glob(f"*/{METRICS}"))
        for metrics in Journal(path.parent).recorded()
    ]
    write_bytes(run.root / METRICS, "".join(lines).encode())
