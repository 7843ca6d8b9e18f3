"""Results as tables on the terminal."""

from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from splitaudit.results import Results
from splitaudit.sweeps.summary import SweepResults
from splitaudit.verdicts import defence_lines

WIDEST_TABLE = 200
PREDICTIONS_ON = "Predictions were switched on (server.predictions). Split learning does not give them out."
SWEEP_COLUMNS = {
    "Victim %": "victim_accuracy",
    "Accuracy %": "accuracy",
    "Fidelity %": "fidelity",
    "Cost, points": "accuracy_lost",
    "Flagged at": "flagged_at",
    "Inversion MSE": "inversion_mse",
}


def print_results(results: Results, folder: Path) -> None:
    console, victim = _console(), results.victim
    console.print(
        f"Victim ({results.mode}, N={results.server_layers}): {victim.accuracy:.1%} accuracy on "
        f"{victim.test_images:,} test images. Always naming one class gives {victim.majority_class:.1%}."
    )
    if results.predictions:
        console.print(PREDICTIONS_ON)
    if results.attacks:
        console.print(_attack_table(results))
    elif not results.inversions:
        console.print("The config has no [[attack]] entry, so none was run.")
    for attack in results.attacks:
        if attack.details:
            shown = (
                f"{key} {value:.3g}" if isinstance(value, float) else f"{key} {value}"
                for key, value in attack.details.items()
            )
            console.print(f"{attack.id}: {', '.join(shown)}")
    if results.inversions:
        console.print(_inversion_table(results))
    for line in defence_lines(results):
        console.print(line)
    for warning in results.warnings:
        console.print(f"Warning: {warning}", style="yellow")
    console.print(f"Results: {folder / 'results.json'}", soft_wrap=True)


def _attack_table(results: Results) -> Table:
    poisoned = results.mode != "frozen"
    transfers = any(attack.transfer for attack in results.attacks)
    figures = ["Accuracy", "Fidelity", *["Victim"] * poisoned, "Queries", "Seconds", *["FGSM", "PGD"] * transfers]
    columns = [Column(title, justify="right", no_wrap=True) for title in figures]
    table = Table(Column("Attack", overflow="fold"), Column("Holds", overflow="fold"), *columns, box=box.SIMPLE_HEAD)
    for attack in results.attacks:
        cells = ["failed"]
        if attack.status == "done":
            shares = [attack.accuracy, attack.fidelity, *([attack.victim_accuracy] if poisoned else [])]
            cells = [*(f"{share:.1%}" for share in shares), f"{attack.queries:,}", f"{attack.seconds:.1f}"]
            cells += [f"{attack.transfer.fgsm:.1%}", f"{attack.transfer.pgd:.1%}"] if attack.transfer else []
        table.add_row(*map(Text, (attack.id, attack.holds, *cells)))
    return table


def _inversion_table(results: Results) -> Table:
    figures = [Column(title, justify="right", no_wrap=True) for title in ("Epoch", "MSE", "PSNR", "SSIM")]
    table = Table(Column("Inversion", overflow="fold"), *figures, "Picture", box=box.SIMPLE_HEAD)
    for each in results.inversions:
        cells = (
            [f"{each.mse:.4f}", f"{each.psnr:.1f}", f"{each.ssim:.3f}", each.picture] if each.picture else ["failed"]
        )
        table.add_row(*map(Text, (each.id, "last" if each.epoch is None else str(each.epoch), *cells)))
    if (sharpest := results.sharpest) and (mean := sharpest.mean_image):
        table.add_row("the mean image", "", f"{mean.mse:.4f}", f"{mean.psnr:.1f}", f"{mean.ssim:.3f}")
    return table


def print_sweep(results: SweepResults, folder: Path) -> None:
    console = _console()
    labels = [Column(Text(title), overflow="fold") for title in (*results.rows[0].point, "Attack")]
    shown = {title: name for title, name in SWEEP_COLUMNS.items() if any(name in row.figures for row in results.rows)}
    figures = [Column(title, justify="right", no_wrap=True) for title in ("Seeds", *shown)]
    table = Table(*labels, *figures, box=box.SIMPLE_HEAD)
    for row in results.rows:
        seeds = f"{row.seeds} ({row.failed} failed)" if row.failed else row.seeds
        shares = [row.figures[name].text(name) if name in row.figures else "" for name in shown.values()]
        table.add_row(*(Text(str(cell)) for cell in (*row.point.values(), row.attack, seeds, *shares)))
    console.print(table)
    if any(outcome.predictions for outcome in results.outcomes):
        console.print(PREDICTIONS_ON)
    for warning in dict.fromkeys(
        text for each in results.outcomes for text in each.warnings or filter(None, [each.error])
    ):
        console.print(f"Warning: {warning}", style="yellow")
    console.print(f"Results: {folder / 'summary.csv'}", soft_wrap=True)


def _console() -> Console:
    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = WIDEST_TABLE
    return console
