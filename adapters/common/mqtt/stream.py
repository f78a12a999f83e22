"""A buffered, non-blocking byte stream over paho's TCP, TLS or WebSocket socket."""

import asyncio
import socket
import ssl
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from paho.mqtt import client as paho

_CHUNK_BYTES = 1 << 16
_MAX_READS_PER_CALLBACK = 16
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class MemorySocket:
    """The socket that paho sees: it reads and writes control packets in memory."""

    def __init__(self) -> None:
        self.input, self.output = bytearray(), bytearray()

    def recv(self, size: int) -> bytes:
        if not self.input:
            raise BlockingIOError
        data = bytes(self.input[:size])
        del self.input[:size]
        return data

    def send(self, data: bytes) -> int:
        self.output += data
        return len(data)

    def setblocking(self, flag: bool) -> None:
        """Do nothing: memory never blocks."""

    def close(self) -> None:
        """Do nothing: `Stream` owns the network socket."""


class PahoClient(paho.Client):
    """A paho client that hands its network socket to the caller."""

    network_socket: Any = None
    memory_socket: MemorySocket

    def _create_socket_connection(self) -> socket.socket:
        tcp_socket = super()._create_socket_connection()
        tcp_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return tcp_socket

    def _create_socket(self) -> Any:
        self.network_socket = super()._create_socket()
        self.network_socket.setblocking(False)
        self.memory_socket = MemorySocket()
        return self.memory_socket

    async def open_socket(self, *arguments: Any, **options: Any) -> None:
        """Call the blocking `connect` on a daemon thread, which cannot delay process exit."""
        result: Future[None] = Future()
        result.set_running_or_notify_cancel()

        def connect() -> None:
            try:
                self.connect(*arguments, **options)
            except Exception as error:
                result.set_exception(error)
            else:
                result.set_result(None)

        threading.Thread(target=connect, name="armful-connect", daemon=True).start()
        try:
            await asyncio.wrap_future(result)
        except asyncio.CancelledError:
            result.add_done_callback(lambda _: self.network_socket and self.network_socket.close())
            raise


class Stream:
    """Calls `on_data` with each chunk received, and `on_error` when the socket fails or closes."""

    def __init__(
        self,
        network_socket: Any,
        on_data: Callable[[bytes], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        self._socket, self._on_data, self._on_error = network_socket, on_data, on_error
        self._descriptor = network_socket.fileno()
        self._is_plain_tcp = type(network_socket) is socket.socket
        self._loop = asyncio.get_running_loop()
        self._output = bytearray()
        self._chunk = b""  # TLS and WebSocket writes must be retried with the same bytes
        self._is_flush_scheduled = self._is_writer_added = self._is_closed = False
        self.is_reading = False

    def set_reading(self, is_reading: bool) -> None:
        """Start or stop reading from the socket."""
        if self._is_closed or is_reading == self.is_reading:
            return
        self.is_reading = is_reading
        if is_reading:
            self._loop.add_reader(self._descriptor, self._read)
            self._schedule_buffered_read()
        else:
            self._loop.remove_reader(self._descriptor)

    def write(self, data: bytes | bytearray) -> None:
        """Buffer `data`. All writes of one event loop iteration share a system call."""
        self._output += data
        if not self._is_flush_scheduled:
            self._is_flush_scheduled = True
            self._loop.call_soon(self.flush)

    def flush(self) -> None:
        """Send as much of the buffer as the socket accepts without blocking."""
        self._is_flush_scheduled = False
        if self._is_closed:
            return
        try:
            while self._chunk or self._output:
                if not self._chunk:
                    self._chunk = bytes(self._output[:_CHUNK_BYTES])
                    del self._output[:_CHUNK_BYTES]
                self._chunk = self._chunk[self._socket.send(self._chunk) :]
        except _WOULD_BLOCK:
            pass
        except OSError as error:
            self._chunk = b""
            self._output.clear()
            self._read()  # a DISCONNECT packet or a TLS alert gives a more specific cause
            self._on_error(error)
            return
        if self._is_writer_added != bool(self._chunk):
            self._is_writer_added = bool(self._chunk)
            if self._chunk:
                self._loop.add_writer(self._descriptor, self.flush)
            else:
                self._loop.remove_writer(self._descriptor)

    def close(self) -> None:
        """Flush once, then close the socket."""
        self.set_reading(False)
        self.flush()
        self._is_closed = True
        self._loop.remove_writer(self._descriptor)
        with suppress(OSError):
            self._socket.close()

    def _read(self) -> None:
        for _ in range(_MAX_READS_PER_CALLBACK):
            if not self.is_reading:
                return
            try:
                if not (data := self._socket.recv(_CHUNK_BYTES)):
                    raise ConnectionResetError("the broker closed the connection")
            except _WOULD_BLOCK:
                break
            except OSError as error:
                self.set_reading(False)
                self._on_error(error)
                return
            self._on_data(data)
            if self._is_plain_tcp and len(data) < _CHUNK_BYTES:
                return
        self._schedule_buffered_read()

    def _schedule_buffered_read(self) -> None:
        # Bytes that TLS has already decrypted do not make the socket readable.
        if not self._is_plain_tcp and self._socket.pending():
            self._loop.call_soon(self._read)
