"""What ten times as much costs, on a narrow model, where overheads show most. Process start-up is left out."""

from benchmarks.rig import BATCH, Rig, compare, heading
from splitaudit_core.runtime.metrics import MetricsLogger


def measure(rig: Rig) -> None:
    heading("Ten times as much, an eighth of the width, seconds", "Tenfold", "Onefold", "Ratio")
    base = _epoch_seconds(rig, clients=3, steps=4)
    compare("Clients, 30 against 3, each with 512 images", _epoch_seconds(rig, clients=30, steps=4), base, digits=2)
    compare("Data, 15,360 images against 1,536", _epoch_seconds(rig, clients=3, steps=40), base, digits=2)
    budgets = (25_600, 2_560)
    attacks = [{"name": "craft", "id": f"craft-{each}", "queries": each, "fit": {"steps": 1}} for each in budgets]
    model = rig.frozen_model(5, rig.width / 8)
    run = rig.run({"data": {"source": rig.images(BATCH)}, "model": model, "attack": attacks})
    more, fewer = (float(next(MetricsLogger(run.attacker(f"craft-{each}")).recorded())["seconds"]) for each in budgets)
    compare("Queries, 25,600 against 2,560", more, fewer, digits=2)


def _epoch_seconds(rig: Rig, *, clients: int, steps: int) -> float:
    config = {
        "data": {"source": rig.images(clients * steps * BATCH)},
        "model": {"width": rig.width / 8},
        "training": {"clients": clients, "epochs": 2},
    }
    *_, last = MetricsLogger(rig.run(config).server).recorded()
    return float(last["seconds"])
