"""A TCP relay on loopback that holds all traffic for a fixed time, for kernels that have no netem."""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from splitaudit_core.wire.channels import split_address


class _End(asyncio.Protocol):
    def __init__(self, delay: float, peer: "_End | None" = None) -> None:
        self._delay, self.peer = delay, peer

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        assert self.peer is not None
        asyncio.get_running_loop().call_later(self._delay, self.peer.transport.write, data)

    def connection_lost(self, error: Exception | None) -> None:
        if self.peer is not None:
            asyncio.get_running_loop().call_later(self._delay, self.peer.transport.close)


class _Entrance(_End):
    def __init__(self, delay: float, target: str) -> None:
        super().__init__(delay)
        self._target = target

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.transport.pause_reading()
        self._dialling = asyncio.create_task(self._dial())

    async def _dial(self) -> None:
        loop = asyncio.get_running_loop()
        _, self.peer = await loop.create_connection(lambda: _End(self._delay, self), *split_address(self._target))
        self.transport.resume_reading()


@contextmanager
def delayed(target: str, round_trip: float) -> Iterator[str]:
    """Yields an address that leads to `target`."""
    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(loop.create_server(lambda: _Entrance(round_trip / 2, target), "127.0.0.1", 0))
    (thread := threading.Thread(target=loop.run_forever, daemon=True)).start()
    try:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        server.close()
