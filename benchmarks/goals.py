"""A run of gpu.toml beside the goals for one H100: python -m benchmarks.goals RUN"""

import sys
from collections.abc import Iterator
from pathlib import Path

from splitaudit.evaluation.results import Results
from splitaudit.presets.catalogue import Preset
from splitaudit_core.runtime.metrics import MetricsLogger

TRAINING_SECONDS, ATTACK_SECONDS, TIMED_CUT = 180, 300, 8
VICTIM_ACCURACY, VICTIM_MARGIN, ATTACK_MARGIN = 91.89, 1, 3


def _goals(folder: Path, results: Results) -> Iterator[tuple[str, float, str, float]]:
    if not results.attacks:
        # An epoch that was trained again after a stop counts once.
        epochs = {line["epoch"]: float(line["seconds"]) for line in MetricsLogger(folder / "server").recorded()}
        yield f"seconds for {len(epochs)} epochs", sum(epochs.values()), "at most", TRAINING_SECONDS
        yield "the victim's accuracy", 100 * results.victim.accuracy, "at least", VICTIM_ACCURACY - VICTIM_MARGIN
        return
    if results.server_layers == TIMED_CUT:
        yield "seconds for the attacks", sum(each.seconds or 0 for each in results.attacks), "at most", ATTACK_SECONDS
    attacks, here = {each.id: each for each in results.attacks}, ["frozen", results.server_layers]
    for point, attack, figure, value in Preset("table2", "paper").published():
        if [point["case"], point["model.server_layers"]] == here and attack in attacks and "victim" not in figure:
            yield f"{attack}'s {figure}", 100 * getattr(attacks[attack], figure), "at least", value - ATTACK_MARGIN


def main(folder: Path) -> None:
    results = Results.read(folder)
    print(f"N={results.server_layers}, on {', '.join(results.devices['server'])}")
    for what, found, bound, goal in _goals(folder, results):
        met = found <= goal if bound == "at most" else found >= goal
        print(f"{what}: {found:.1f}, against {bound} {goal:g}: {'met' if met else 'MISSED'}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
