"""A round-robin TCP load balancer on loopback, which skips backends that refuse a connection."""

import asyncio
import itertools
import threading
from contextlib import suppress


class LoadBalancer:
    """Runs on its own thread while it is entered. Clients connect to `url`."""

    def __init__(self, backend_ports):
        self._backend_count, self._ports = len(backend_ports), itertools.cycle(backend_ports)
        self._started = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), daemon=True)

    def __enter__(self):
        self._thread.start()
        self._started.wait()
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()

    async def _serve(self):
        self._loop, self._stopping = asyncio.get_running_loop(), asyncio.Event()
        server = await asyncio.start_server(self._forward_connection, "127.0.0.1", 0)
        self.url = f"mqtt://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        self._started.set()
        await self._stopping.wait()
        server.close()

    async def _forward_connection(self, client_reader, client_writer):
        for _ in range(self._backend_count):
            with suppress(OSError):
                reader, writer = await asyncio.open_connection("127.0.0.1", next(self._ports))
                with suppress(asyncio.CancelledError):
                    await asyncio.gather(_copy(client_reader, writer), _copy(reader, client_writer))
                break
        client_writer.close()


async def _copy(reader, writer):
    try:
        with suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)
                await writer.drain()
    finally:
        writer.close()
