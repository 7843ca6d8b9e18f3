"""The malicious client's process: enrol, run one attack, write a surrogate."""

import logging
import resource
import sys
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch
from pydantic import TypeAdapter

from splitaudit_attacker.attacks import AnyAttack, Attack, Findings
from splitaudit_attacker.attacks.adaptive.fallback import fall_back
from splitaudit_attacker.attacks.probe.attack import Probe
from splitaudit_attacker.fitting.loop import FITTING
from splitaudit_attacker.fitting.scales import Scales
from splitaudit_attacker.fitting.transcript import Transcript
from splitaudit_attacker.oracles.base import CutOff
from splitaudit_attacker.oracles.connection import AttackerConnection
from splitaudit_attacker.oracles.over_grpc import open_oracle
from splitaudit_attacker.workbench import Workbench
from splitaudit_client.connection import Connection
from splitaudit_core.data.stored import LabelledSet, read_stored
from splitaudit_core.defences.base import screening_of
from splitaudit_core.errors import RunError
from splitaudit_core.models.architecture import build_surrogate
from splitaudit_core.models.cutting.split import SplitModel
from splitaudit_core.parties import AUXILIARY_DATA, PUBLIC_WEIGHTS, SURROGATE, TRAINING_DATA, AttackerParty, lock_folder
from splitaudit_core.runtime.compute import start_compute
from splitaudit_core.runtime.devices import describe
from splitaudit_core.runtime.files import Weights, read_tensors, snapshot, write_bytes, write_json, write_tensors
from splitaudit_core.runtime.metrics import METRICS, MetricsLogger
from splitaudit_core.runtime.seeds import drawing_from, generator_for
from splitaudit_core.wire.credentials import trusted_certificate

log = logging.getLogger(__name__)

REPORT = "report.json"
FAILURE = "failure.txt"
SALVAGE_MEMORY, SALVAGE_STEPS = 1e9, 50


class Report(Findings):
    seconds: float  # From joining to the finished surrogate.
    fit_seconds: float  # The part of that spent on fitting it.
    memory_gb: float  # The process's peak on the host,
    gpu_memory_gb: float | None = None  # and on its GPU.


def run_attacker(folder: Path, address: str, *, insecure: bool = False, threads: int | None = None) -> Path:
    """Run the attack of a prepared folder against the server at `address`. Returns the surrogate's path."""
    party = AttackerParty.read(folder)
    attack: Attack = TypeAdapter(AnyAttack).validate_python(party.attack, context=folder)
    with ExitStack() as stack:
        stack.enter_context(lock_folder(folder))
        compute = stack.enter_context(start_compute(party.compute, place=-1, threads=threads))
        certificate = trusted_certificate(folder, insecure=insecure)
        connections = [
            stack.enter_context(Connection(address, token, certificate, party.network)) for token in party.tokens
        ]
        stack.enter_context(connections[0].heartbeat())
        stack.enter_context(drawing_from(generator_for(party.seed), compute.device))
        surrogate = build_surrogate(party.architecture, folder, compute, attack.surrogate)
        public = _public_weights(folder, surrogate)
        random_start = snapshot(surrogate.server.state_dict()) if public else {}
        surrogate.whole.load_state_dict(public, strict=False)
        samples, auxiliary = folder / TRAINING_DATA, folder / AUXILIARY_DATA
        replies = [each.join(describe(compute.device)) for each in connections]
        sessions = [session for reply in replies if (session := reply()) is not None]
        if len(sessions) < len(connections):
            raise RunError(f"the server has no session left for {attack.id}")
        (folder / METRICS).unlink(missing_ok=True)  # An interrupted attack starts again from its beginning.
        started = time.monotonic()
        screening = screening_of(party.architecture.defences)
        clients = [AttackerConnection(*each, screening) for each in zip(connections, sessions, strict=True)]
        rows = party.honest.rows if attack.mimics_clients else party.architecture.modality.rows_at_once
        queries = attack.queries if attack.sends_queries else 0
        oracle = open_oracle(surrogate.client, compute, clients, sessions[0], queries=queries, rows=rows)
        log.info("%s joined with %d queries to spend", attack.id, oracle.remaining)
        bench = Workbench(
            oracle=oracle,
            surrogate=surrogate,
            architecture=party.architecture,
            honest=party.honest,
            samples=LabelledSet.read(samples, compute.device) if samples.exists() else None,
            auxiliary=read_stored(auxiliary, compute.device) if auxiliary.exists() else None,
            public=public,
            generator=generator_for(party.seed, "attack"),
            compute=compute,
            metrics=MetricsLogger(folder),
            random_start=random_start,
        )
        findings = _run_to_the_end(attack.suited_to(bench), bench)
        write_tensors(folder / SURROGATE, surrogate.whole.state_dict())
        fitting = sum(float(line["seconds"]) for line in bench.metrics.recorded() if line.get("task") == FITTING)
        report = Report(
            seconds=round(time.monotonic() - started, 2),
            fit_seconds=round(fitting, 2),
            memory_gb=_peak_memory_gb(),
            gpu_memory_gb=_peak_gpu_memory_gb(compute.device),
            **dict(findings),
        )
        write_json(folder / REPORT, report.model_dump())
        # Last, so that the server counts an attack as complete only when its surrogate is safe on disk.
        for connection in connections:
            connection.complete()
    return folder / SURROGATE


def _public_weights(folder: Path, surrogate: SplitModel) -> Weights:
    """A surrogate of another shape than the victim takes those that fit."""
    shapes = {name: value.shape for name, value in surrogate.whole.state_dict().items()}
    public = read_tensors(folder / PUBLIC_WEIGHTS) if (folder / PUBLIC_WEIGHTS).exists() else {}
    return {name: value for name, value in public.items() if shapes.get(name) == value.shape}


def _run_to_the_end(attack: Attack, bench: Workbench) -> Findings:
    """An attack that the server cuts off is scored on the best use that we know of the answers that it had."""
    transcript, start = Transcript(SALVAGE_MEMORY, SALVAGE_STEPS if bench.oracle.live else None), None
    if bench.screening and not attack.mimics_clients:
        bench.oracle.listeners.append(transcript.add)
        start = snapshot(bench.surrogate.server.state_dict())
    try:
        return attack.run(bench) or Findings()
    except CutOff:
        log.info("%s was cut off with %d answers", attack.id, len(transcript))
    if start:
        bench.surrogate.server.load_state_dict(start)
        bench = replace(bench, scales=Scales())
    fall_back(bench, transcript, Probe().fit_for(bench))
    return Findings(details={"answers_before_cut_off": len(transcript)})


def _peak_memory_gb() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9, 2)


def _peak_gpu_memory_gb(device: torch.device) -> float | None:
    return round(torch.cuda.max_memory_reserved(device) / 1e9, 2) if device.type == "cuda" else None


def attack_report(folder: Path) -> Report:
    return Report.model_validate_json((folder / REPORT).read_bytes())


def record_failure(folder: Path, reason: str) -> None:
    write_bytes(folder / FAILURE, reason.encode())


def attack_failure(folder: Path) -> str | None:
    """Why the attack last failed, where whoever started it could tell."""
    return (folder / FAILURE).read_text(encoding="utf-8") if (folder / FAILURE).exists() else None
