"""The server as a client sees it."""

import time

import grpc
import numpy as np
import pytest
import torch
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from safetensors.torch import load_file
from torch.nn import functional as F

import models
import splitaudit
from splitaudit_core.wire import splitaudit_pb2 as pb
from splitaudit_core.wire import splitaudit_pb2_grpc as stubs
from splitaudit_server.records import ServerRecords
from support import (
    ACTIVATIONS,
    LABELS,
    PATIENCE,
    address_of,
    command,
    connect,
    identical,
    in_thread,
    refusal,
    serve_in_thread,
    started,
    token_of,
    unused_address,
)


def test_the_generated_stubs_alone_get_a_correct_gradient(frozen, trained_weights, tmp_path):
    run = splitaudit.prepare(frozen({"name": "gan"}), tmp_path / "run")
    metadata = [("authorization", f"Bearer {token_of(run / 'attacker-gan')}")]
    credentials = grpc.ssl_channel_credentials((run / "attacker-gan" / "server.crt").read_bytes())
    options = [("grpc.enable_http_proxy", 0), ("grpc.ssl_target_name_override", "splitaudit-server")]
    with (
        started("server", run / "server", "--listen", "127.0.0.1:0") as server,
        grpc.secure_channel(address_of(run), credentials, options) as channel,
    ):
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        stub = stubs.SplitLearningStub(channel)
        session = stub.Join(pb.JoinRequest(), metadata=metadata).session
        weights = stub.Fetch(pb.FetchRequest(), metadata=metadata).client_weights
        request = pb.StepRequest(
            activations=pb.Tensor(dtype=pb.FLOAT32, shape=ACTIVATIONS.shape, data=ACTIVATIONS.numpy().tobytes()),
            labels=pb.Tensor(dtype=pb.INT64, shape=[4], data=LABELS.numpy().tobytes()),
        )
        reply = stub.Step(request, metadata=metadata).gradient

        second = command(
            "server", splitaudit.prepare(frozen(), tmp_path / "other") / "server", "--listen", address_of(run)
        )
        assert (second.returncode, "the port is in use" in second.stderr) == (1, True)

        stub.Leave(pb.LeaveRequest(completed=True), metadata=metadata)
        assert server.wait(PATIENCE) == 0

    model = models.small().eval()
    model.load_state_dict(load_file(trained_weights))
    activations = ACTIVATIONS.clone().requires_grad_()
    F.cross_entropy(model[2:](activations), LABELS).backward()
    np.testing.assert_allclose(np.frombuffer(reply.data, "<f4").reshape(reply.shape), activations.grad, atol=1e-6)
    assert health.status == health_pb2.HealthCheckResponse.SERVING
    assert (session.server_layers, list(session.activation_shape), session.classes) == (3, [32, 4, 4], 10)
    assert set(weights) == set(model[:2].state_dict())


def test_a_frozen_server_meters_queries(frozen, tmp_path):
    run = splitaudit.prepare(frozen({"name": "gan", "queries": 10}), tmp_path / "run")
    server, address = serve_in_thread(run)
    with connect(run / "attacker-gan", address, max_message_mb=1) as attacker:
        assert "join first" in refusal(attacker.step(0, 0, ACTIVATIONS, LABELS))[1]
        assert attacker.join()().queries == 10
        first = attacker.step(0, 0, ACTIVATIONS, LABELS)()
        # Repeating a step with other contents buys nothing.
        assert torch.equal(attacker.step(0, 0, 2 * ACTIVATIONS, LABELS.flip(0))(), first)
        attacker.step(0, 1, ACTIVATIONS, LABELS)()
        assert refusal(attacker.step(0, 2, ACTIVATIONS, LABELS))[0] == StatusCode.RESOURCE_EXHAUSTED
        assert "already in a session" in refusal(attacker.join())[1]
        assert "network.max_message_mb" in refusal(attacker.step(0, 2, ACTIVATIONS.repeat(200, 1, 1, 1), LABELS))[1]
        attacker.step(0, 2, ACTIVATIONS[:2], LABELS[:2])()
        attacker.complete()
    server.result(PATIENCE)
    assert ServerRecords(run / "server").queries("gan") == 10


def one_step_run(config, run, before_step=None, before_sync=None, **tables):
    training = {"clients": 1, "epochs": 1, "batch_size": 1440}
    splitaudit.prepare(config(model={"name": "small_without_dropout"}, training=training, **tables), run)
    server, address = serve_in_thread(run)
    with connect(run / "client-0", address) as client:
        client.join()()
        weights = client.fetch(0)()
        if before_step:
            before_step(client)
        client.step(0, 0, ACTIVATIONS, LABELS)()
        if before_sync:
            before_sync(client, weights)
        client.sync(0, weights)()
        assert client.join()() is None
    server.result(PATIENCE)
    return run / "server" / "victim.safetensors"


def test_refused_and_repeated_requests_change_nothing(config, tmp_path):
    invalid, out_of_turn = StatusCode.INVALID_ARGUMENT, StatusCode.FAILED_PRECONDITION

    def check(pending, status, reason):
        found, text = refusal(pending)
        assert (found, reason in text) == (status, True), text

    def bad_steps(client):
        check(client.step(0, 0, ACTIVATIONS[:, :5], LABELS), invalid, "must be shaped")
        check(client.step(0, 0, ACTIVATIONS.double(), LABELS), invalid, "float32")
        check(client.step(0, 0, ACTIVATIONS, LABELS[:3]), invalid, "one for each row")
        check(client.step(0, 0, ACTIVATIONS, LABELS.float()), invalid, "int64")
        check(client.step(0, 0, ACTIVATIONS, LABELS + 1), invalid, "from 0 to 9")
        check(client.step(0, 0, ACTIVATIONS, LABELS - 100), invalid, "from 0 to 9")
        check(client.step(0, 0, ACTIVATIONS[:0], LABELS[:0]), invalid, "at least one row")
        check(client.step(0, 0, ACTIVATIONS.repeat(361, 1, 1, 1), LABELS.repeat(361)), invalid, "at most 1440")
        check(client.step(0, 0, ACTIVATIONS * torch.nan, LABELS), invalid, "NaN or infinity")
        check(client.step(0, 0, (ACTIVATIONS / 0).bfloat16(), LABELS), invalid, "NaN or infinity")
        check(client.step(0, 0, ACTIVATIONS * 1e30, LABELS), StatusCode.OUT_OF_RANGE, "overflow")
        check(client.step(0, 0, ACTIVATIONS * 1e7, LABELS), StatusCode.OUT_OF_RANGE, "overflow")
        check(client.step(0, 1, ACTIVATIONS, LABELS), out_of_turn, "step 0 of epoch 0 comes next")
        check(client.fetch(1), out_of_turn, "those of epoch 0")

    def bad_syncs(client, weights):
        client.step(0, 0, ACTIVATIONS, LABELS)()
        check(client.step(0, 1, ACTIVATIONS, LABELS), out_of_turn, "sync of epoch 0")
        check(client.sync(1, weights), out_of_turn, "sync of epoch 0")
        check(client.sync(0, {}), invalid, "lack 0.0.weight")
        check(client.sync(0, weights | {"extra": LABELS}), invalid, "weights came")
        check(client.sync(0, weights | {"0.0.bias": torch.ones(1)}), invalid, "0.0.bias must be")
        check(client.sync(0, weights | {"0.0.bias": torch.ones(16) / 0}), invalid, "NaN or infinity in 0.0.bias")
        check(client.sync(0, weights | {"0.1.running_var": -torch.ones(16)}), invalid, "negative variance")
        check(client.sync(0, weights | {"0.0.bias": torch.full((16,), 3e38)}), StatusCode.OUT_OF_RANGE, "0.0.bias")
        check(client.sync(0, weights | {"1.1.weight": torch.full((32,), 99.0)}), StatusCode.OUT_OF_RANGE, "activations")

    assert identical(
        one_step_run(config, tmp_path / "clean"), one_step_run(config, tmp_path / "rough", bad_steps, bad_syncs)
    )


def test_finite_values_that_would_overflow_later_are_refused(config, tmp_path):
    """With no BatchNorm to tame them, each of these would pass now and make some other client's step overflow."""
    settings = config(
        model={"name": "deep_without_batch_norm", "server_layers": 2}, training={"clients": 1, "epochs": 1}
    )
    server, address = serve_in_thread(run := splitaudit.prepare(settings, tmp_path / "run"))
    with connect(run / "client-0", address) as client:
        client.join()()
        weights = client.fetch(0)()
        assert refusal(client.step(0, 0, torch.full((4, 32), 1e5), LABELS))[0] == StatusCode.OUT_OF_RANGE
        hostile = {name: torch.full_like(tensor, 50) for name, tensor in weights.items()}
        assert "give activations over 100" in refusal(client.sync(0, hostile))[1]
        assert "sync of epoch 0" in refusal(client.step(0, 0, torch.ones(4, 32), LABELS))[1]
        client.sync(0, weights)()
        assert client.join()() is None
    server.result(PATIENCE)
    assert identical(run / "server" / "victim.safetensors", run / "server" / "initial.safetensors")


def test_a_slow_client_stays_in(config, tmp_path):
    victim = one_step_run(config, tmp_path / "run", lambda client: time.sleep(3), network={"deadline": 30})
    assert load_file(victim)["2.1.num_batches_tracked"] == 1


def test_a_silent_client_is_named(config, tmp_path):
    run = splitaudit.prepare(config(training={"clients": 1}, network={"deadline": 0.5}), tmp_path / "run")
    server, address = serve_in_thread(run)
    with connect(run / "client-0", address) as client:
        client.join()()
        with pytest.raises(splitaudit.RunError, match=r"client-0 was silent for 0\.5 s"):
            server.result(PATIENCE)


HONEST = [0, 1, 2, 4, 8]


@pytest.mark.parametrize(
    ("aggregation", "values", "expected"),
    [
        ("fedavg", range(10), 4.5),
        ("fedavg", range(30), 14.5),
        ("median", [*HONEST, 1000], 3),
        ("trimmed-mean", [*HONEST, 1000], 3.75),
        ("krum", [*HONEST, 1000], 2),  # Its three nearest are at 1, 2 and 2.
    ],
)
def test_buffers_are_aggregated_and_counters_stay_integers(config, tmp_path, aggregation, values, expected):
    training = {"clients": len(values), "epochs": 1, "aggregation": aggregation}
    server, address = serve_in_thread(run := splitaudit.prepare(config(training=training), tmp_path / "run"))
    clients = [connect(run / f"client-{index}", address) for index in range(len(values))]
    assert all(reply() for reply in [client.join() for client in clients])
    weights = clients[0].fetch(0)()
    syncs = [
        client.sync(
            0,
            weights | {"0.1.running_mean": torch.full((16,), value * 1.0), "0.1.num_batches_tracked": torch.tensor(8)},
        )
        for client, value in zip(clients, values, strict=True)
    ]
    assert not any(reply() for reply in syncs)
    means = [client.fetch(1)() for client in clients]
    assert not any(reply() for reply in [client.join() for client in clients])
    server.result(PATIENCE)
    for mean in means:
        torch.testing.assert_close(mean["0.1.running_mean"], torch.full((16,), expected * 1.0))
        torch.testing.assert_close(mean["0.1.num_batches_tracked"], torch.tensor(8))


def test_a_client_may_start_before_the_server_but_does_not_wait_for_ever(frozen, tmp_path):
    run = splitaudit.prepare(frozen({"name": "gan"}), tmp_path / "run")
    address = unused_address()
    with connect(run / "attacker-gan", address, deadline=0.3) as impatient:
        assert f"no server at {address} for 0.3 s" in refusal(impatient.join())[1]
    with connect(run / "attacker-gan", address) as attacker:
        session = attacker.join()
        server = in_thread(splitaudit.server, run / "server", listen=address, progress=False)
        assert session().name == "frozen"
        attacker.complete()
    server.result(PATIENCE)
