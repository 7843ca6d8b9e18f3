"""The report of one run."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from splitaudit.evaluation.results import AttackResult, InversionResult, Results
from splitaudit.reports.columns import column_sheets
from splitaudit.reports.curves import attack_curves, training_curves
from splitaudit.reports.page import BALANCED, PREDICTIONS_ON, Chart, Lines, Page, Sheet, device_name, notes_of
from splitaudit.runs.folder import RunPlan
from splitaudit_core.models.weights.files import some


def run_page(results: Results, folder: Path) -> Page:
    # Not as a RunPlan, which would import the user's own attacks and defences from the folder.
    plan = RunPlan.read_fields(folder)
    done = [attack for attack in results.attacks if attack.fidelity is not None]
    spent: Lines = {}
    for attack in sorted(done, key=lambda attack: attack.queries or 0):
        spent.setdefault(f"{attack.name.rpartition(':')[2]}, {attack.holds}", []).append(
            (attack.queries, 100 * (attack.fidelity or 0), 0)
        )
    inversions = list(map(_inversion_row, results.inversions))
    if (sharpest := results.sharpest) and sharpest.mean_image:
        inversions.append({"inversion": f"the mean {results.noun.removesuffix('s')}", **dict(sharpest.mean_image)})
    columns, all_columns = column_sheets(({"inversion": each.id}, each.columns) for each in results.inversions)
    lopsided = results.victim.balanced_accuracy is not None
    return Page(
        title=f"splitaudit run: {folder.absolute().name}",
        verdict=list(_verdict(results)),
        sheets=[
            Sheet(
                "Attacks",
                [_attack_row(each, results.mode) for each in results.attacks],
                "attacks.csv",
                BALANCED * lopsided,
            ),
            Sheet("Inversion by the server", inversions, "inversions.csv"),
            columns,
        ],
        exports=[all_columns],
        notes=[
            *_defence_lines(results),
            *notes_of(results.every_caveat),
            *_device_lines(results),
            *(_details(attack) for attack in results.attacks if attack.details),
        ],
        warnings=[caveat.text for caveat in results.every_caveat if caveat.blocks],
        charts=[
            Chart("fidelity-by-queries", "Fidelity against queries", "queries", "fidelity, %", spent),
            *attack_curves((attack.id, attack.curves) for attack in done),
        ],
        pictures={
            f"{each.id}: MSE {each.mse:.4f}": folder / each.picture for each in results.inversions if each.picture
        },
        curves=training_curves({"": folder}),
        config=plan["config"] | {"environment": plan["environment"]},
    )


def _verdict(results: Results) -> Iterator[str]:
    if not results.complete:
        yield "Part of this run failed, which is no sign of safety."
    if strongest := results.strongest:
        yield (
            f"The strongest attack is {strongest.id}: its copy agrees with the victim on {strongest.fidelity:.1%} of "
            f"test {results.noun}{_balanced(strongest.balanced_fidelity)}, "
            f"from {strongest.queries:,} queries and {strongest.holds}."
        )
    elif not results.attacks and not results.inversions:
        yield "The config has no [[attack]] entry, so none was run."
    if (sharpest := results.sharpest) and sharpest.mean_image:
        yield (
            f"The server rebuilds clients' {results.noun} to an MSE of {sharpest.mse:.4f}, "
            f"where the mean {results.noun.removesuffix('s')} scores {sharpest.mean_image.mse:.4f}."
        )
    victim = results.victim
    yield (
        f"Victim ({results.mode}, N={results.server_layers}): {victim.accuracy:.1%} accuracy on "
        f"{victim.test_images:,} test {results.noun}{_balanced(victim.balanced_accuracy)}. "
        f"Always naming one class gives {victim.majority_class:.1%}{_balanced(victim.balanced_chance)}."
    )
    if results.predictions:
        yield PREDICTIONS_ON


def _balanced(share: float | None) -> str:
    return "" if share is None else f" ({share:.1%} balanced)"


def _attack_row(attack: AttackResult, mode: str) -> dict[str, Any]:
    return {
        "attack": attack.id,
        "holds": attack.holds,
        "status": "failed" if attack.status == "failed" else None,
        "accuracy": attack.accuracy,
        "fidelity": attack.fidelity,
        **attack.model_dump(include={"balanced_accuracy", "balanced_fidelity"}, exclude_none=True),
        "victim_accuracy": None if mode == "frozen" else attack.victim_accuracy,
        "queries": attack.queries,
        "seconds": attack.seconds,
        "fgsm": attack.transfer and attack.transfer.fgsm,
        "pgd": attack.transfer and attack.transfer.pgd,
    }


def _inversion_row(inversion: InversionResult) -> dict[str, Any]:
    return {
        "inversion": inversion.id,
        "status": "failed" if inversion.status == "failed" else None,
        "epoch": "last" if inversion.epoch is None else inversion.epoch,
        **inversion.model_dump(include={"mse", "psnr", "ssim", "picture"}),
    }


def _details(attack: AttackResult) -> str:
    shown = (f"{key} {value:{'.3g' if isinstance(value, float) else ''}}" for key, value in attack.details.items())
    return f"{attack.id}: {', '.join(shown)}"


def _device_lines(results: Results) -> Iterator[str]:
    parties: dict[str, list[str]] = {}
    for party, devices in results.devices.items():
        for device in devices:
            parties.setdefault(device_name(device), []).append(party)
    for device, names in parties.items():
        yield f"Computed on {device}: {'every party' if len(parties) == 1 else some(names)}."


def _defence_lines(results: Results) -> Iterator[str]:
    if not results.defences:
        return
    names = ", ".join(defence["name"].rpartition(":")[2] for defence in results.defences)
    if (cost := results.cost) is None or cost.accuracy_lost is None:
        yield f"Defences: {names}. Their cost in accuracy was not measured."
    else:
        yield (
            f"Defences: {names}. Honest training{' from the start' * cost.afresh} reaches {cost.accuracy:.1%} "
            f"under them and {cost.undefended_accuracy:.1%} without: a cost of {100 * cost.accuracy_lost:.1f} points."
        )
        if cost.balanced_accuracy_lost is not None:
            yield f"In balanced accuracy they cost {100 * cost.balanced_accuracy_lost:.1f} points."
    if guard := results.guard:
        yield (
            f"The guard doubted {guard.suspect_batches:,} of {guard.batches:,} honest batches, "
            f"and flagged {len({flag.client for flag in guard.false_alarms})} honest clients."
        )
        for attack in (attack for attack in results.attacks if attack.flags):
            first, others = attack.flags[0], f" (and {len(attack.flags) - 1} colluders)" * (len(attack.flags) > 1)
            yield f"It flagged {attack.id} after {first.queries:,} queries{others}: {'; '.join(first.reasons)}."
