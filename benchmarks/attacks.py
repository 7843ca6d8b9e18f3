"""Each attack at N=8, from joining to its surrogate, beside what the authors' recipe would take on this machine."""

from benchmarks.rig import Rig, Tables, heading, row
from splitaudit.config.loading import load_config
from splitaudit.evaluation.results import Results
from splitaudit_attacker.attacks import Attack
from splitaudit_attacker.fitting.loop import FITTING
from splitaudit_core.runtime.metrics import MetricsLogger

# Their code's cost at 100,000 queries, in images of the plain training loop, extrapolated from a few steps of each.
AUTHORS_COST = {"craft": 0.84e6, "gan": 3.2e6, "gm": 29e6, "train": 0.31e6, "softtrain": 13 * 0.31e6}
SHORT_QUERIES, SHORT_STEPS = 2560, 12  # Whole batches for every attack.
CLASSES = 10
CACHING = "caching activations"


def measure(rig: Rig) -> None:
    heading("Attacks at N=8 with default settings, seconds", "splitaudit", "Authors*", "Faster by", "Peak GB")
    images = rig.images(10_000)
    entries: list[Tables] = [
        {"name": name} | ({"data": images} if name == "gm" else {}) for name in (*AUTHORS_COST, "probe", "emgan")
    ]
    config = {"data": {"source": images}, "model": rig.frozen_model(8), "attack": entries}
    run = rig.run(config if rig.full else config | {"attack": [_shortened(entry) for entry in entries]})
    results, total = Results.model_validate_json(run.results.read_bytes()), 0.0
    baseline = rig.baseline()
    for attack, result in zip(load_config(config).attack, results.attacks, strict=True):
        assert result.seconds is not None
        found = result.seconds + (0 if rig.full else _time_left_out(attack, MetricsLogger(run.attacker(attack.id))))
        comparison = ["", ""]
        if attack.name in AUTHORS_COST:
            authors, total = AUTHORS_COST[attack.name] / baseline, total + found
            comparison = [f"{authors:,.0f}", f"{authors / found:.1f}x"]
        row(
            attack.name,
            [f"{found:,.0f}", *comparison, f"{result.memory_gb}" * rig.full],
            "" if rig.full else "extrapolated",
        )
    row("the paper's five", [f"{total:,.0f}"])
    print("* Always extrapolated, from their code's cost on a CPU as a multiple of the plain loop's.")


def _shortened(entry: Tables) -> Tables:
    whole_batches = {"min_steps": 1} if entry["name"] in ("gan", "emgan") else {}
    return entry | {"queries": SHORT_QUERIES, "fit": {"steps": SHORT_STEPS}} | whole_batches


def _time_left_out(attack: Attack, metrics: MetricsLogger) -> float:
    """Each phase takes time in proportion to its queries or its steps, but for a cache of fixed size."""
    by_queries = attack.queries / SHORT_QUERIES
    steps = attack.fit.length(attack.queries // CLASSES) if attack.name == "probe" else attack.fit.steps
    factors = {
        FITTING: by_queries if attack.name == "emgan" else steps / SHORT_STEPS,
        CACHING: by_queries if attack.name == "craft" else 1,
    }
    phases = (line for line in metrics.recorded() if "task" in line)
    return sum(float(phase["seconds"]) * (factors.get(str(phase["task"]), by_queries) - 1) for phase in phases)
