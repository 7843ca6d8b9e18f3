"""The models that attacks stole, from a run, a sweep or an audit."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from torch import nn

from splitaudit.evaluation.results import AttackResult, Results
from splitaudit.runs.folder import RunFolder, RunPlan
from splitaudit.runs.reopen import renew_layouts
from splitaudit.sweeps.grid import CASE
from splitaudit_core.errors import InputError
from splitaudit_core.models.architecture import build_split
from splitaudit_core.models.weights.loading import load_weights
from splitaudit_core.parties import read_versioned
from splitaudit_core.runtime.files import read_tensors
from splitaudit_core.runtime.seeds import drawing_from, generator_for, without_sweep_suffix


class _Stolen(NamedTuple):
    root: Path
    result: AttackResult
    id: str
    server_layers: int


def _stolen_in(folder: Path) -> Iterator[_Stolen]:
    """A sweep's folder may also hold runs of earlier configs. An audit's outsider and controls stole nothing."""
    if not (path := folder / "results.json").exists():
        raise InputError(f"{folder} has no finished run, sweep or audit")
    fields = read_versioned(path)
    aside = ("outsider", "control") if fields.get("kind") == "audit" else ()
    listed = {
        (each["run"], each["attack"]) for each in fields.get("outcomes", ()) if each["point"].get(CASE) not in aside
    }
    for run in sorted({run for run, _ in listed if run}) if "outcomes" in fields else [""]:
        results = Results.read(folder / run)
        for each in results.attacks:
            if each.surrogate and (not run or (run, without_sweep_suffix(each.id)) in listed):
                yield _Stolen(folder / run, each, without_sweep_suffix(each.id), results.server_layers)


def load_surrogate(folder: Path, attack_id: str | None, server_layers: int | None) -> nn.Module:
    done = list(_stolen_in(folder))
    chosen = [each for each in done if attack_id in (None, each.id) and server_layers in (None, each.server_layers)]
    if not chosen:
        held = sorted({f"{each.id} at N={each.server_layers}" for each in done})
        raise InputError(f"{folder} has no such surrogate. It has: {', '.join(held) or 'none'}")
    root, result, *_ = max(chosen, key=lambda each: each.result.balanced_fidelity or each.result.fidelity or 0)
    renew_layouts(run := RunFolder(root), plan := RunPlan.read(root))
    variant = next(each.surrogate for each in plan.config.attack if each.id == result.id)
    with drawing_from(generator_for("surrogate")):
        model = build_split(plan.architecture, run.scorer, variant=variant).whole
    load_weights(model, read_tensors(path := root / str(result.surrogate)), path)
    return model.eval()
