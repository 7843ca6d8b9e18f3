"""Short runs through every CUDA branch. They need a GPU, or the stand-in that test_standin.py gives them."""

import os
import sys
import warnings
from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import splitaudit
from samples import tones
from splitaudit_core.data.images.format import ImageFormat
from splitaudit_core.defences.decoy import Decoy
from splitaudit_core.models.architecture import Architecture, build_split
from splitaudit_core.runtime.compute import Compute
from splitaudit_core.runtime.devices import CPU
from splitaudit_core.runtime.seeds import generator_for
from splitaudit_core.settings import ComputeSettings, TrainingSettings
from splitaudit_server.rpc.calls import Refusal, Step
from splitaudit_server.training.layers import FrozenLayers, LearningLayers
from support import MODELS, NO_TRIALS, PATIENCE, address_of, command, identical, started

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")

CUDA = {"device": "cuda", "precision": "auto", "clients_per_process": 2}
BRIEF = {"queries": 640, "fit": {"steps": 4, "cache": 128}}
ATTACKS = [
    *({"name": name, **BRIEF} for name in ("gm", "train", "softtrain", "naive")),
    {"name": "gm", "id": "gm-norm", "loss": "norm", **BRIEF},
    {"name": "probe", "synthesis_steps": 2, **BRIEF},
    {"name": "craft", "steps": 5, **BRIEF},
    {"name": "gan", "min_steps": 4, **BRIEF},
    {"name": "emgan", "min_steps": 4, "generators": 2, **BRIEF},
    {"name": "adaptive", "samples": 50, **BRIEF},
]
INVERSIONS = [{"name": "decoder", "steps": 4, "refine_steps": 2}, {"name": "optimisation", "steps": 4}]
FEW = {"train_images": 512}
TRAINING = {"clients": 2, "epochs": 2, "batch_size": 64}
IMAGES = ImageFormat(shape=(3, 32, 32), mean=(0.5,), std=(0.25,))


def run_on_the_gpu(settings, folder):
    results = splitaudit.run(settings, folder, progress=False)
    assert results.complete, results.warnings
    assert {"server", "scorer", *(f"attacker-{each.id}/0" for each in results.attacks)} <= results.devices.keys()
    assert all("(cuda:" in device for (device,) in results.devices.values()), results.devices
    return results


def test_attacks_on_a_frozen_server_and_inversions(frozen, tmp_path):
    settings = frozen(
        *ATTACKS,
        *({"name": name, **BRIEF} for name in ("knockoff", "copycat", "dfme", "distil")),
        compute=CUDA,
        server={"predictions": True},
        inversion=INVERSIONS,
        transfer={"images": 20, "pgd_steps": 2},
    )
    results = run_on_the_gpu(settings, tmp_path)
    assert results.victim.accuracy > 0.9
    assert torch.cuda.get_device_name() in (tmp_path / "report.html").read_text()


def test_attacks_on_a_learning_server(config, tmp_path):
    attacks = [each | {"start_epoch": 0} for each in (*ATTACKS, {"name": "drift", **BRIEF})]
    training = TRAINING | {"mode": "scratch", "batch_size": 32}
    results = run_on_the_gpu(config(compute=CUDA, data=FEW, training=training, attack=attacks), tmp_path)
    assert {"client-0", "client-1"} <= results.devices.keys()


def test_a_linear_server_is_copied_exactly(frozen, tmp_path):
    settings = frozen({"name": "probe", "queries": 300}, compute=CUDA, model={"server_layers": 1})
    assert run_on_the_gpu(settings, tmp_path).attacks[0].fidelity == 1


@pytest.mark.parametrize("defence", ["guard", "decoy"])
def test_the_adaptive_attack_on_a_defence(config, tmp_path, defence):
    attacks = [{"name": "adaptive", **BRIEF}, {"name": "adaptive", "id": "with-samples", "samples": 100, **BRIEF}]
    tables = {"data": FEW, "training": TRAINING, "attack": attacks, "assessment": NO_TRIALS}
    run_on_the_gpu(config(compute=CUDA, defence=[{"name": defence}], **tables), tmp_path)


def test_a_resumed_run_with_every_other_defence_ends_the_same(config, tmp_path):
    names = ["contrast-normalisation", "l1", "bottleneck", "laplace-noise", "dropout", "top-k", "distance-correlation"]
    defences = [{"name": name} for name in (*names, "gradient-clipping", "guard", "query-budget")]
    defences += [{"name": name, "warm_up_steps": 2} for name in ("ressfl", "adversarial-noise")]
    defences += [{"name": "gradient-noise", "scale": 0.1}, {"name": "gradient-quantisation", "bits": 8}]
    settings = config(
        compute=CUDA,
        data=FEW,
        training=TRAINING | {"mode": "scratch"},
        defence=defences,
        assessment=NO_TRIALS,
        attack=[{"name": "gan", "start_epoch": 1, "queries": 64, "fit": {"steps": 1, "cache": 4}}],
        inversion=INVERSIONS[:1],
    )
    run_on_the_gpu(settings, tmp_path)
    first = load_file(tmp_path / "victim.safetensors")
    checkpoints = tmp_path.glob("*/checkpoints/training/epoch-0002.safetensors")
    for path in (*checkpoints, tmp_path / "server" / "victim.safetensors"):
        path.unlink()
    splitaudit.run(settings, tmp_path, resume=True, progress=False)
    assert identical(first, tmp_path / "victim.safetensors")


@pytest.mark.parametrize("model", ["with_attention", "WithConstant", "NamesDevices"])
def test_a_model_of_ones_own(config, tmp_path, model):
    settings = config(
        compute=CUDA,
        data=FEW,
        model={"name": f"{MODELS}:{model}", "server_layers": 2},
        training=TRAINING | {"clients": 1},
        attack=[{"name": "probe", **BRIEF}],
    )
    run_on_the_gpu(settings, tmp_path)


@pytest.mark.parametrize("model", ["mlp", "cnn1d"])
def test_a_table_and_signals(tmp_path, model):
    signals, labels = tones()
    np.savez(
        source := tmp_path / "data.npz", x=signals.reshape(len(signals), -1) if model == "mlp" else signals, y=labels
    )
    settings = {
        "data": {"source": str(source)},
        "model": {"name": model, "width": 0.25},
        "training": TRAINING,
        "compute": CUDA | {"threads": 1},
        "attack": [{"name": name, **BRIEF} for name in ("probe", "craft")],
        "inversion": INVERSIONS,
    }
    run_on_the_gpu(settings, tmp_path / "run")


def test_a_client_that_has_no_gpu_is_reported_or_fails(config, tmp_path):
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    for device in ("auto", "cuda"):
        settings = config(compute={"device": device}, data=FEW, training={"clients": 1, "epochs": 1})
        with started(
            "server", (run := splitaudit.prepare(settings, tmp_path / device)) / "server", "--listen", "127.0.0.1:0"
        ) as server:
            client = command("client", run / "client-0", "--server", address_of(run), env=os.environ | hidden)
            if device == "cuda":
                assert "compute.device is cuda, but torch sees 0 CUDA devices" in client.stderr
            else:
                assert server.wait(PATIENCE) == 0
                assert "client-0 computed on the CPU" in splitaudit.score(run, progress=False).warnings[-1]


def test_an_audit_finds_an_undefended_model_unsafe(frozen, tmp_path):
    settings = frozen(compute=CUDA, model={"server_layers": 1}, audit={"cuts": [1], "samples": 50})
    (setting,) = splitaudit.audit(settings, tmp_path, quick=True, progress=False).settings
    assert setting.verdict == "unsafe"
    assert min(setting.fidelity.values()) > 0.95


@contextmanager
def counting():
    """A real GPU tells of its waits alone."""
    counts = Counter()
    if standin := sys.modules.get("standin_device"):
        standin.counts.clear()
        yield counts
        counts.update(standin.counts)
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield counts
        finally:
            torch.cuda.set_sync_debug_mode("default")
    counts["waits"] = sum("called a synchronizing" in str(each.message) for each in caught)


@pytest.mark.parametrize("server", ["frozen", "learning", "decoy"])
def test_a_server_step_waits_twice(tmp_path, server):
    defences = (Decoy(),) if server == "decoy" else ()
    architecture = Architecture(
        name="vgg11", width=0.125, server_layers=5, classes=10, modality=IMAGES, defences=defences
    )
    compute, task = Compute(ComputeSettings(device="cuda")), architecture.task
    model = build_split(architecture, tmp_path, compute)
    if server == "frozen":
        layers = FrozenLayers(model.server, task, compute)
    else:
        layers = LearningLayers(model, model, task, compute, TrainingSettings(), rate=0.05, under_attack=False)
    for number in range(2):
        step = Step(0, number, torch.rand(16, *model.activation_shape(IMAGES.shape)), torch.arange(16) % 10)
        with counting() as counts:
            gradient = layers.gradient(step, lambda logits: None)
            if server != "frozen":
                layers.update(0.01, 0.01)
    print(server, dict(counts))
    assert counts["waits"] == 2
    assert gradient.shape == step.activations.shape and gradient.any()
    before = {name: value.clone() for name, value in model.whole.state_dict().items()}
    with pytest.raises(Refusal):
        layers.gradient(Step(0, 2, step.activations * torch.nan, step.labels), lambda logits: None)
    assert identical(before, model.whole.state_dict())


@pytest.mark.parametrize("kind", ["synthetic", "realistic"])
def test_synthesis_is_on_the_gpu_and_like_the_cpus(kind):
    on_gpu, on_cpu = (getattr(IMAGES, kind)(8, generator_for(), device) for device in (torch.device("cuda"), CPU))
    assert on_gpu.is_cuda
    assert (on_gpu.cpu().float() - on_cpu.float()).abs().mean() < 0.01
