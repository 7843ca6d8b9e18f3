"""What both ends of a connection must agree on."""

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from splitaudit_core.errors import InputError
from splitaudit_core.settings import NetworkSettings
from splitaudit_core.wire.credentials import SERVER_NAME

KEEPALIVE_MS = 30_000


def channel_options(network: NetworkSettings) -> list[tuple[str, int]]:
    return [
        ("grpc.max_receive_message_length", network.max_message_bytes),
        ("grpc.max_send_message_length", network.max_message_bytes),
        ("grpc.enable_http_proxy", 0),  # A proxy variable would capture even loopback.
        ("grpc.so_reuseport", 0),  # Two servers would share a port in silence.
        # Pings find a dead peer during a long wait. The server must allow them more often than they come.
        ("grpc.keepalive_time_ms", KEEPALIVE_MS),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.min_ping_interval_without_data_ms", KEEPALIVE_MS // 3),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1000),
    ]


def dial(address: str, certificate: bytes | None, network: NetworkSettings) -> grpc.Channel:
    """A channel with a socket of its own, which trusts only `certificate`. Without one, nothing is encrypted."""
    split_address(address)
    options = [*channel_options(network), ("grpc.use_local_subchannel_pool", 1)]
    if certificate is None:
        return grpc.insecure_channel(address, options)
    credentials = grpc.ssl_channel_credentials(certificate)
    return grpc.secure_channel(address, credentials, [*options, ("grpc.ssl_target_name_override", SERVER_NAME)])


def check_health(channel: grpc.Channel, timeout: float) -> grpc.RpcError | None:
    """None if the server answers, else why it does not."""
    return HealthStub(channel).Check.future(HealthCheckRequest(), timeout=timeout).exception()


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 65536) or "/" in host:
        raise InputError(f"{address!r} is not an address: write HOST:PORT, as in 127.0.0.1:50051")
    return host, int(port)
