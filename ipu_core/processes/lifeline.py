"""Telling every process at once when one fails, dies or falls silent.

A collective cannot tell a slow process from a lost one, so ours wait without limit. Instead, a thread in each
process keeps a connection to process 0, which passes news on. Messages are lines of JSON.
Each second they name the latest collective, since processes that wait in different ones would wait for ever.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import selectors
import socket
import sys
import threading
import time
from typing import Any, Callable, NamedTuple, NoReturn

from .launch import Launch, LaunchError

SILENCE = "IPU_CORE_SILENCE_SECONDS"
_SECONDS_OF_SILENCE = 30
_SECONDS_TO_STOP = 20.0  # From the news of a failure, for the main thread to end in good order.
_SECONDS_TO_CONNECT = 60.0
_TICK = 1.0


class Failure(NamedTuple):
    rank: int
    message: str
    status: str = "failed"
    code: int = 1


class ProcessFailed(RuntimeError):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


class _Peer:
    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.unread = b""
        self.silent_ticks = 0
        self.is_done = False


class Lifeline:
    def __init__(self, launch: Launch, address: str | None, share: Callable[[Any], Any]) -> None:
        """`address` is this process's own, and `share` gives process 0's value to all."""
        self.failure: Failure | None = None  # The first that this process has heard of.
        self.on_failure: Callable[[], None] = lambda: None  # Called in the watching thread.
        self.wakers: list[Callable[[], None]] = []  # As are these, which break off waits that cannot be polled.
        self.first_code: int | None = None  # Process 0's exit code, once it has left.
        self.place = (0, "")  # How many collectives this process has begun, and the kind of the last.
        rank, size = launch.rank, launch.size
        self._rank, self._size = rank, size
        self._patience = _seconds_of_silence(launch)
        self._news = threading.Condition()
        self._failed_at = 0.0
        self._has_left = False
        try:
            self._peers = _accept(size, address, share) if rank == 0 else _connect(rank, share)
        except OSError as error:
            raise LaunchError(
                f"Process {rank} of {size} cannot connect to the others ({error}). Set MASTER_ADDR to an address of "
                "process 0's host that all can reach, on any port."
            ) from error
        os.register_at_fork(after_in_child=self._disown)
        threading.Thread(target=self._watch, name="ipu-core lifeline", daemon=True).start()

    def fail(self, failure: Failure) -> Failure:
        """Tell the others, unless an earlier failure is known. Returns the first."""
        with self._news:
            if self.failure is None:
                self.failure, self._failed_at = failure, time.monotonic()
                self._send({"failure": failure})
                self._news.notify_all()
            return self.failure

    def await_failure(self, seconds: float) -> None:
        with self._news:
            self._news.wait_for(lambda: self.failure, seconds)

    def await_first_process(self) -> None:
        """This one's work is done, so that its death would no longer be a failure."""
        with self._news:
            self._send({"done": True})
            self._news.wait_for(lambda: not self._peers)

    def leave(self, code: int) -> None:
        with self._news:
            self._send({"left": code})
            self._has_left = True

    def _watch(self) -> None:
        next_tick = 0.0
        while not self._has_left:
            for connection in _readable(list(self._peers)):
                self._read(connection)
            if time.monotonic() < next_tick:
                continue
            next_tick = time.monotonic() + _TICK
            self._send({"place": self.place})
            # Ticks are counted, and not the time, so that a job which is suspended as a whole can go on.
            for connection, peer in list(self._peers.items()):
                peer.silent_ticks += 1
                if peer.silent_ticks * _TICK > self._patience:
                    self._lose(connection, f"has not answered for {self._patience} s. It is frozen, or cut off")
            if self.failure and not self._has_left and time.monotonic() - self._failed_at > _SECONDS_TO_STOP:
                print(f"Error: {self.failure.message}", file=sys.stderr)
                exit_now(self.failure.code)

    def _read(self, connection: socket.socket) -> None:
        peer, received = self._peers[connection], b""
        with contextlib.suppress(OSError):
            received = connection.recv(1 << 16)
        if not received:
            self._lose(connection, "has died without reporting an error, as when it is killed or runs out of memory")
            return
        peer.silent_ticks = 0
        *lines, peer.unread = (peer.unread + received).split(b"\n")
        for message in map(json.loads, lines):
            peer.is_done |= "done" in message
            if "place" in message:
                self._check_in_step(peer, *message["place"])
            if "failure" in message:
                self._hear(Failure(*message["failure"]))
            if "left" in message:
                self.first_code = message["left"] if peer.rank == 0 else None
                self._drop(connection)
                return

    def _check_in_step(self, peer: _Peer, count: int, kind: str) -> None:
        own_count, own_kind = self.place
        has_ended_early = peer.is_done and count < own_count
        if has_ended_early or (count == own_count and kind != own_kind):
            doing = "has ended" if has_ended_early else f"waits in {kind}"
            message = (
                f"Process {peer.rank} of {self._size} {doing}, while process {self._rank} waits in {own_kind}. "
                "All must take the same steps, so none may stop early or skip a batch by itself."
            )
            self._hear(Failure(peer.rank, message))

    def _lose(self, connection: socket.socket, what: str) -> None:
        peer = self._peers[connection]
        if not peer.is_done:
            self._hear(Failure(peer.rank, f"Process {peer.rank} of {self._size} {what}."))
        self._drop(connection)

    def _hear(self, failure: Failure) -> None:
        if self.fail(failure) is failure and not self._has_left:
            self.on_failure()
            for wake in self.wakers:
                wake()

    def _drop(self, connection: socket.socket) -> None:
        with self._news:
            del self._peers[connection]
            connection.close()
            self._news.notify_all()

    def _send(self, message: dict[str, Any]) -> None:
        with self._news:
            for connection in () if self._has_left else self._peers:
                with contextlib.suppress(OSError):  # Reading will tell.
                    connection.sendall(json.dumps(message).encode() + b"\n")

    def _disown(self) -> None:
        """A forked worker must not keep its parent's connections alive."""
        for connection in self._peers:
            connection.close()
        self._peers, self._news = {}, threading.Condition()


def uncaught_error() -> BaseException | None:
    """For exit handlers: the exception that is ending the program, if there is one."""
    # A prompt or a test runner also records errors that it survives. A runner catches them below the outermost frame.
    traceback = getattr(sys, "last_traceback", None)
    is_fatal = traceback is not None and traceback.tb_frame.f_back is None and not hasattr(sys, "ps1")
    return sys.last_value if is_fatal else None


def exit_now(code: int) -> NoReturn:
    """An ordinary exit would wait for a collective that can never finish."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(code)


def _accept(size: int, address: str | None, share: Callable[[Any], Any]) -> dict[socket.socket, _Peer]:
    """The port is open only until all have come, and only to those that have the token."""
    peers: dict[socket.socket, _Peer] = {}
    token = os.urandom(16).hex()
    with socket.create_server((address or "", 0), backlog=size) as server:
        server.settimeout(_SECONDS_TO_CONNECT)
        share([address or socket.gethostname(), server.getsockname()[1], token])
        while len(peers) < size - 1:
            connection, greeting = server.accept()[0], b""
            connection.settimeout(10 * _TICK)
            with contextlib.suppress(OSError):
                greeting = connection.recv(len(token) + 8)
            if greeting.startswith(token.encode()):
                peers[_prompt(connection)] = _Peer(int(greeting[len(token) :]))
            else:
                connection.close()
    return peers


def _connect(rank: int, share: Callable[[Any], Any]) -> dict[socket.socket, _Peer]:
    host, port, token = share(None)
    connection = socket.create_connection((host, port), _SECONDS_TO_CONNECT)
    connection.sendall(f"{token}{rank:08}".encode())
    return {_prompt(connection): _Peer(0)}


def _prompt(connection: socket.socket) -> socket.socket:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.settimeout(_TICK)
    return connection


def _readable(connections: list[socket.socket]) -> list[socket.socket]:
    with selectors.DefaultSelector() as selector:
        for connection in connections:
            selector.register(connection, selectors.EVENT_READ, connection)
        return [key.data for key, _ in selector.select(_TICK)]


def _seconds_of_silence(launch: Launch) -> float:
    if launch.launcher == "poprun" and not os.environ.get(SILENCE):
        return math.inf  # The SDK compiles for minutes, and may not let our thread run meanwhile.
    text = os.environ.get(SILENCE) or str(_SECONDS_OF_SILENCE)
    if not text.isdecimal() or int(text) < 3:
        raise LaunchError(f"The environment's {SILENCE} must be a whole number of 3 or more, but is {text!r}.")
    return int(text)
