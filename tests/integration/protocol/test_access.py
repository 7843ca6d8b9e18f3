"""Who may call the server, and that nothing a caller sends can disturb it."""

import itertools
import random
from collections import Counter
from contextlib import suppress

import psutil
import pytest
import torch
from grpc import StatusCode
from hypothesis import given
from hypothesis import strategies as st

import splitaudit
from splitaudit_client.connection import Connection
from splitaudit_core.settings import NetworkSettings
from splitaudit_core.wire import splitaudit_pb2 as pb
from splitaudit_core.wire.channels import dial
from splitaudit_core.wire.codec import encode, encode_weights
from splitaudit_core.wire.credentials import trusted_certificate
from splitaudit_server.records import ServerRecords
from splitaudit_server.rpc.service import MAX_OPEN_CALLS
from support import (
    ACTIVATIONS,
    LABELS,
    PATIENCE,
    UnreliableLink,
    child_named,
    command,
    connect,
    descendants,
    identical,
    in_thread,
    refusal,
    serve_in_thread,
    started,
    token_of,
    wait_until,
    write_config,
)


class RawCaller:
    """Sends any bytes to any method."""

    def __init__(self, folder, address):
        self.channel, self.token = dial(address, trusted_certificate(folder), NetworkSettings()), token_of(folder)

    def start(self, method, message, token=None):
        call = self.channel.unary_unary(f"/splitaudit.v1.SplitLearning/{method}")
        payload = message if isinstance(message, bytes) else message.SerializeToString()
        return call.future(payload, metadata=[("authorization", f"Bearer {token or self.token}")])


def step_request(activations=ACTIVATIONS, labels=LABELS, **place):
    request = pb.StepRequest(**place)
    encode(activations, request.activations)
    encode(labels, request.labels)
    return request


def sync_request(weights, epoch):
    request = pb.SyncRequest(epoch=epoch)
    encode_weights(weights, request.client_weights)
    return request


@pytest.mark.parametrize("insecure", [False, True])
def test_a_token_crosses_the_network_in_the_clear_only_with_insecure(frozen, tmp_path, insecure):
    run = splitaudit.prepare(frozen({"name": "train", "fit": {"steps": 1, "cache": 0}}), tmp_path / "run")
    server, address = serve_in_thread(run, insecure=insecure)
    with UnreliableLink(address, seed=0, delay=0) as link:
        splitaudit.attack(run / "attacker-train", server=link.address, insecure=insecure, progress=False)
    server.result(PATIENCE)
    assert (token_of(run / "attacker-train").encode() in link.traffic) == insecure


def test_a_mismatch_of_credentials_is_named_at_once(frozen, tmp_path):
    run, other = (splitaudit.prepare(frozen({"name": "gan"}), tmp_path / name) for name in ("run", "other"))
    (server, address), (plain, plain_address) = serve_in_thread(run), serve_in_thread(other, insecure=True)
    folder, certificate = run / "attacker-gan", trusted_certificate(run / "server")
    assert splitaudit.health(folder, server=address)
    assert not splitaudit.health(other / "attacker-gan", server=address)
    assert command("health", folder, "--server", plain_address).returncode == 1

    assert "another certificate" in refusal(connect(other / "attacker-gan", address).join())[1]
    assert "--insecure" in refusal(connect(other / "attacker-gan", plain_address).join())[1]
    assert "--insecure" in refusal(Connection(address, token_of(folder), None, NetworkSettings(deadline=0.3)).join())[1]
    for token in ("", "guess", token_of(other / "attacker-gan")):
        assert (
            refusal(Connection(address, token, certificate, NetworkSettings()).join())[0] == StatusCode.UNAUTHENTICATED
        )

    connect(folder, address).complete()
    Connection(plain_address, token_of(other / "attacker-gan"), None, NetworkSettings()).complete()
    assert [each.result(PATIENCE) for each in (server, plain)] == [None, None]
    (run / "server" / "server.key").unlink()
    with pytest.raises(splitaudit.InputError, match=r"TLS needs .*server\.key.*--insecure"):
        splitaudit.server(run / "server", listen="127.0.0.1:0")


def test_secrets_stay_in_their_own_folders(config, tmp_path):
    settings = config(training={"clients": 1}, attack=[{"name": "train", "fit": {"steps": 1, "cache": 0}}])
    run, seen = tmp_path / "run", []
    with started("run", write_config(tmp_path / "config.toml", settings), "--out", run) as process:
        wait_until(lambda: child_named(process, "attacker-train"))
        for child in descendants(process):
            with suppress(psutil.NoSuchProcess):
                seen += [*child.cmdline(), *child.environ().values()]
        seen += process.communicate(timeout=PATIENCE)
    assert process.returncode == 0
    secrets = {f"{party}/party.json": token_of(run / party) for party in ("client-0", "attacker-train")}
    secrets["server/server.key"] = (run / "server" / "server.key").read_text().splitlines()[2]
    files = {path.relative_to(run).as_posix(): path.read_bytes() for path in run.rglob("*") if path.is_file()}
    for home, secret in secrets.items():
        assert [name for name, content in files.items() if secret.encode() in content] == [home]
        assert secret not in "".join(seen)
        assert (run / home).parent.stat().st_mode & 0o077 == 0


def test_a_client_that_hoards_calls_holds_up_nobody(frozen, tmp_path):
    run = splitaudit.prepare(frozen({"name": "gan"}, {"name": "craft"}), tmp_path / "run")
    server, address = serve_in_thread(run)
    hoarder, released = RawCaller(run / "attacker-gan", address), []

    def never_sends():
        wait_until(lambda: released)
        yield b""

    method = hoarder.channel.stream_unary("/splitaudit.v1.SplitLearning/Step")
    calls = [method.future(never_sends(), metadata=[("authorization", f"Bearer {hoarder.token}")]) for _ in range(60)]
    strangers = [method.future(never_sends()) for _ in range(60)]
    assert {call.code() for call in strangers} == {StatusCode.UNAUTHENTICATED}
    wait_until(lambda: sum(call.done() for call in calls) == len(calls) - MAX_OPEN_CALLS)
    with connect(run / "attacker-craft", address) as other:
        assert other.join()().name == "frozen"
        other.complete()
    released.append(True)
    assert Counter(call.code() for call in calls)[StatusCode.INVALID_ARGUMENT] == MAX_OPEN_CALLS
    connect(run / "attacker-gan", address).complete()
    server.result(PATIENCE)


def bad_requests(chance, weights, epoch, step):
    """Endless requests that would be in turn, were it not for one fault each, with the status that each deserves."""
    invalid, out_of_turn, too_large = (
        StatusCode.INVALID_ARGUMENT,
        StatusCode.FAILED_PRECONDITION,
        StatusCode.OUT_OF_RANGE,
    )
    floats = [name for name, tensor in weights.items() if tensor.is_floating_point()]

    def spoil(tensor, value):
        spoiled = tensor.clone()
        spoiled.view(-1)[chance.randrange(tensor.numel())] = value
        return spoiled

    def step_with(**fault):
        return "Step", step_request(**{"epoch": epoch, "step": step} | fault)

    def edited(**fields):
        _, request = step_with()
        for name, value in fields.items():
            setattr(request.activations, name, value)
        return "Step", request

    def sync_with(change):
        name = chance.choice(floats)
        return "Sync", sync_request(weights | {name: change(weights[name])}, epoch)

    def nonfinite():
        return chance.choice([torch.nan, torch.inf, -torch.inf])

    kinds = [
        (invalid, lambda: step_with(activations=ACTIVATIONS[:, : chance.randrange(32)])),
        (invalid, lambda: step_with(activations=ACTIVATIONS.to(chance.choice([torch.float64, torch.int32])))),
        (invalid, lambda: step_with(activations=spoil(ACTIVATIONS, nonfinite()))),
        (invalid, lambda: step_with(labels=spoil(LABELS, chance.choice([-1, -100, 10, 2**62])))),
        (invalid, lambda: step_with(labels=LABELS[: chance.randrange(4)])),
        (invalid, lambda: edited(data=chance.randbytes(chance.randrange(100)))),
        (invalid, lambda: edited(dtype=chance.choice([0, 99]))),
        (invalid, lambda: (chance.choice(["Step", "Sync", "Fetch", "Leave"]), b"\xff" * chance.randrange(1, 40))),
        (invalid, lambda: sync_with(lambda tensor: spoil(tensor, nonfinite()))),
        (invalid, lambda: sync_with(lambda tensor: tensor[None])),
        (too_large, lambda: step_with(activations=ACTIVATIONS * 10 ** chance.uniform(7, 38))),
        (out_of_turn, lambda: step_with(step=step + chance.randrange(1, 1000))),
        (out_of_turn, lambda: step_with(epoch=epoch + chance.randrange(1, 1000))),
        (out_of_turn, lambda: ("Fetch", pb.FetchRequest(epoch=epoch + chance.randrange(1, 1000)))),
        (StatusCode.UNAUTHENTICATED, lambda: (*step_with(), chance.randbytes(16).hex())),
    ]
    for _ in itertools.count():
        status, make = chance.choice(kinds)
        yield status, make()


@pytest.mark.slow
def test_ten_thousand_bad_requests_leave_the_weights_of_a_clean_run(config, tmp_path):
    epochs, steps = 2, 15
    settings = config(
        model={"name": "small_without_dropout"},
        training={"mode": "scratch", "epochs": epochs},
        network={"max_message_mb": 1},
        attack=[{"name": "gan", "start_epoch": 0}],
    )

    def attacked_victim(run, bad_per_step):
        server, address = serve_in_thread(splitaudit.prepare(settings, run))
        clients = in_thread(splitaudit.client, *run.glob("client-*"), server=address, progress=False)
        caller, chance = RawCaller(run / "attacker-gan", address), random.Random(0)
        with connect(run / "attacker-gan", address) as attacker:
            attacker.join()()
            for epoch in range(epochs):
                weights = attacker.fetch(epoch)()
                for step in range(steps):
                    for status, request in itertools.islice(bad_requests(chance, weights, epoch, step), bad_per_step):
                        call = caller.start(*request)
                        assert (call.code(), bool(call.details())) == (status, True), call.details()
                    if bad_per_step:
                        assert caller.start("Step", bytes(2 << 20)).code() == StatusCode.RESOURCE_EXHAUSTED
                    attacker.step(epoch, step, ACTIVATIONS, LABELS)()
                attacker.sync(epoch, weights)()
            attacker.complete()
        clients.result(PATIENCE)
        server.result(PATIENCE)
        assert ServerRecords(run / "server").queries("gan") == epochs * steps * len(LABELS)
        return run / "server" / "attacks" / "gan.safetensors"

    assert identical(attacked_victim(tmp_path / "clean", 0), attacked_victim(tmp_path / "rough", 334))


tensors = st.builds(
    pb.Tensor,
    dtype=st.integers(0, 10),
    shape=st.sampled_from([[1], [1, 32, 4, 4], []]) | st.lists(st.integers(0, 2**32 - 1), max_size=10),
    data=st.binary(max_size=16) | st.binary(min_size=4, max_size=4).map(lambda word: word * 512),
)
numbers = st.integers(0, 2) | st.integers(0, 2**32 - 1)
calls = st.one_of(
    st.tuples(st.sampled_from(["Join", "Fetch", "Step", "Sync", "Heartbeat"]), st.binary(max_size=40)),
    st.tuples(
        st.just("Step"), st.builds(pb.StepRequest, epoch=numbers, step=numbers, activations=tensors, labels=tensors)
    ),
    st.tuples(
        st.just("Sync"),
        st.builds(
            pb.SyncRequest, epoch=numbers, client_weights=st.dictionaries(st.text(max_size=9), tensors, max_size=3)
        ),
    ),
)


def test_any_call_gets_an_answer_or_a_reason(frozen, tmp_path):
    run = splitaudit.prepare(frozen({"name": "gan"}), tmp_path / "run")
    server, address = serve_in_thread(run)
    caller = RawCaller(run / "attacker-gan", address)
    reasons = {StatusCode.INVALID_ARGUMENT, StatusCode.FAILED_PRECONDITION, StatusCode.OUT_OF_RANGE}

    @given(st.lists(calls, min_size=5, max_size=10))
    def check(sequence):
        for call in (caller.start(*each) for each in sequence):
            assert call.code() == StatusCode.OK or (call.code() in reasons and call.details())

    with connect(run / "attacker-gan", address) as attacker:
        attacker.join()()
        check()
        assert attacker.fetch(0)()
        attacker.complete()
    server.result(PATIENCE)
