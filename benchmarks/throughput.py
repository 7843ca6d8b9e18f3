"""Rows a second over gRPC."""

import itertools
import time
from collections import deque
from contextlib import ExitStack, nullcontext

import torch

import splitaudit
from benchmarks.relay import delayed
from benchmarks.rig import (
    BATCH,
    CLIENTS,
    IMAGE,
    Rig,
    Tables,
    compare,
    heading,
    last_epoch_rate,
    rows_per_second,
    serving,
)
from splitaudit.backends.processes import Child
from splitaudit.runs.folder import RunFolder
from splitaudit_client.connection import Connection, Pending
from splitaudit_core.models.builtin.vgg import vgg11
from splitaudit_core.models.cutting.split import split
from splitaudit_core.parties import AttackerParty
from splitaudit_core.runtime.compute import Compute, start_compute
from splitaudit_core.settings import ComputeSettings
from splitaudit_core.tasks.classification import Classification
from splitaudit_core.wire.credentials import trusted_certificate
from splitaudit_server.rpc.calls import Step
from splitaudit_server.training.layers import FrozenLayers

CUTS = (5, 8)
CIFAR_STEPS, SHORT_STEPS = 39, 4
ROUND_TRIP = 0.02


def training(rig: Rig) -> None:
    heading("Training, ten clients, images a second", "gRPC", "Plain loop", "Ratio")
    bfloat16 = Compute(ComputeSettings()).bfloat16
    for precision, cut in itertools.product(["auto", *["float32"] * bfloat16], CUTS):
        config = _two_epochs(rig, {"width": rig.width, "server_layers": cut}) | {"compute": {"precision": precision}}
        rate = last_epoch_rate(rig.run(config))
        minutes = 200 * CIFAR_STEPS * CLIENTS * BATCH / rate / 60
        title = f"N={cut}, {'bfloat16' if bfloat16 and precision == 'auto' else 'float32'}"
        compare(title, rate, rig.baseline(), note=f"200 epochs in {minutes:,.1f} min, extrapolated")


def queries(rig: Rig) -> None:
    heading("Frozen server, queries a second", "gRPC", "In process", "Ratio")
    for cut in CUTS:
        compare(f"N={cut}", _query_rate(rig, cut), local := _local_query_rate(rig, cut))
        compare(f"N={cut}, two clients with a step in flight each", _query_rate(rig, cut, clients=2), local)


def delay(rig: Rig) -> None:
    heading(f"Round trips of {ROUND_TRIP * 1000:g} ms, N=5, rows a second", "Delayed", "Not delayed", "Ratio")
    narrow = _two_epochs(rig, {"width": rig.width / 4}) | {"compute": {"clients_per_process": 2}}
    compare(
        "Training, a quarter of the width",
        _relayed_training(rig, narrow, ROUND_TRIP),
        _relayed_training(rig, narrow, 0),
    )
    compare("Frozen queries", _query_rate(rig, 5, ROUND_TRIP), _query_rate(rig, 5, 0))


def _two_epochs(rig: Rig, model: Tables) -> Tables:
    rows = (CIFAR_STEPS if rig.full else SHORT_STEPS) * BATCH * CLIENTS
    return {"data": {"source": rig.images(rows)}, "model": model, "training": {"clients": CLIENTS, "epochs": 2}}


def _relayed_training(rig: Rig, config: Tables, round_trip: float) -> float:
    run = RunFolder(splitaudit.prepare(config, rig.new_path()))
    with serving(run) as (children, address), delayed(address, round_trip) as relay:
        for group in run.client_groups(CLIENTS, CLIENTS // config["compute"]["clients_per_process"]):
            children.append(Child(group[0].name, ["client", *group, "--server", relay], run.log(group[0].name)))
        while children[0].status is None:
            time.sleep(0.1)
        if children[0].status:
            raise splitaudit.RunError(children[0].failure())
    return last_epoch_rate(run)


def _local_query_rate(rig: Rig, cut: int) -> float:
    """The server's own code, without the network."""
    steps = itertools.cycle([Step(0, 0, *_batch(rig, cut)), Step(0, 0, *_batch(rig, cut))])
    with start_compute(ComputeSettings()) as compute:
        layers = FrozenLayers(compute.place(split(vgg11(width=rig.width), cut).server), Classification(10), compute)
        return rows_per_second(lambda: layers.gradient(next(steps)))


def _query_rate(rig: Rig, cut: int, round_trip: float | None = None, clients: int = 1) -> float:
    config = {
        "data": {"source": rig.images(BATCH)},
        "model": rig.frozen_model(cut),
        "attack": [{"name": "gan", "queries": 10**9, "attackers": clients}],
    }
    run = RunFolder(splitaudit.prepare(config, rig.new_path()))
    party, certificate = AttackerParty.read(run.attacker("gan")), trusted_certificate(run.server)
    # Two batches in turn, because the server would reuse its forward pass for one.
    steps = enumerate(itertools.cycle([_batch(rig, cut), _batch(rig, cut)]))
    with (
        serving(run) as (_, address),
        nullcontext(address) if round_trip is None else delayed(address, round_trip) as target,
        ExitStack() as stack,
    ):
        connections = [
            stack.enter_context(Connection(target, each, certificate, party.network)) for each in party.tokens
        ]
        unanswered: deque[Pending[torch.Tensor]] = deque()

        def query() -> None:
            number, batch = next(steps)
            unanswered.append(connections[number % clients].step(0, number // clients, *batch))
            if len(unanswered) == clients:
                unanswered.popleft()()

        for connection in connections:
            connection.join()()
        return rows_per_second(query)


def _batch(rig: Rig, cut: int) -> tuple[torch.Tensor, torch.Tensor]:
    shape = split(vgg11(width=rig.width), cut).activation_shape(IMAGE)
    return torch.rand(BATCH, *shape), torch.randint(10, (BATCH,))
