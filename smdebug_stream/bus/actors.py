"""A typed proxy for calling an actor, whether it runs on Ray or in this process.

    page = await archive.call(Archive.page, position, until, form)

A call names the method itself, so mypy checks its arguments and its result. An exception that the
method raises is raised in the caller, with its own type and traceback. A call is never retried,
since a restarted actor has lost its state.

`LocalProxy` is here. `RayProxy` is in `runtime.ray_launcher`, as few modules may import Ray.
"""

from __future__ import annotations

import abc
import asyncio
import concurrent.futures
import contextlib
import functools
import threading
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

A = TypeVar("A")
P = ParamSpec("P")
R = TypeVar("R")

KILL_POLL_SECONDS = 0.1
"""How often a thread that waits for a local actor checks whether that has been killed."""


class ActorUnavailable(Exception):
    """The actor has died or has lost its state, so the caller has to start over."""


class RemoteTraceback(Exception):
    """The text of a traceback in another process. It is shown as the cause of that error."""


def with_remote_traceback(error: BaseException, text: str) -> BaseException:
    """Attach its traceback to an error that has lost it by being pickled."""
    if error.__traceback__ is None:
        error.__cause__ = RemoteTraceback(f"\n{text}")
    return error


class PendingCall(abc.ABC, Generic[R]):
    """The future result of a call. It can be passed to another actor, which then fetches it."""

    @abc.abstractmethod
    def wait(self, timeout: float) -> bool:
        """Block until the call has ended or the time is up. Returns whether it has ended."""

    @abc.abstractmethod
    def result(self) -> R:
        """Block this thread until the result is there."""

    @abc.abstractmethod
    async def result_async(self) -> R: ...


class ActorProxy(abc.ABC, Generic[A]):
    """Calls the async methods of one actor of class `A`. Any call may raise `ActorUnavailable`."""

    def submit(
        self,
        method: Callable[Concatenate[A, P], Coroutine[Any, Any, R]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> PendingCall[R]:
        """Start a call, without waiting for it."""
        return self.send(functools.partial(_invoke, method, args, kwargs))

    async def call(
        self,
        method: Callable[Concatenate[A, P], Coroutine[Any, Any, R]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> R:
        return await self.submit(method, *args, **kwargs).result_async()

    def call_blocking(
        self,
        method: Callable[Concatenate[A, P], Coroutine[Any, Any, R]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> R:
        """Like `call`, for a thread that runs no event loop."""
        return self.submit(method, *args, **kwargs).result()

    @contextlib.contextmanager
    def direct(self) -> Iterator[ActorProxy[A]]:
        """The cheapest proxy for one thread's blocking calls. None may return a `PendingCall`."""
        yield self

    @abc.abstractmethod
    def send(self, request: Callable[[A], Coroutine[Any, Any, R]]) -> PendingCall[R]:
        """Have `request(actor)` awaited where the actor runs. The request can be pickled."""

    @abc.abstractmethod
    def kill(self) -> None: ...


async def _invoke(
    method: Callable[..., Coroutine[Any, Any, R]],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    actor: object,
) -> R:
    return await method(actor, *args, **kwargs)


class LocalProxy(ActorProxy[A]):
    """A proxy for an actor that runs on an event loop of this process. Any thread may use it."""

    def __init__(
        self, actor: A, loop: asyncio.AbstractEventLoop, on_kill: Callable[[], None] = lambda: None
    ) -> None:
        self._actor = actor
        self._loop = loop
        self._on_kill = on_kill
        self._killed = threading.Event()
        self._lock = threading.Lock()
        """Ensures that no call reaches the loop after `kill`, when the loop may be closing."""

    def send(self, request: Callable[[A], Coroutine[Any, Any, R]]) -> PendingCall[R]:
        with self._lock:
            if self._killed.is_set():
                raise ActorUnavailable
            future = asyncio.run_coroutine_threadsafe(request(self._actor), self._loop)
        return _LocalCall(future, self._killed)

    def kill(self) -> None:
        with self._lock:
            self._killed.set()
        self._on_kill()


class _LocalCall(PendingCall[R]):
    """A call that runs as a task on an event loop of this process."""

    def __init__(self, future: concurrent.futures.Future[R], killed: threading.Event) -> None:
        self._future = future
        self._killed = killed

    def wait(self, timeout: float) -> bool:
        return bool(concurrent.futures.wait([self._future], timeout).done)

    def result(self) -> R:
        while not self.wait(KILL_POLL_SECONDS):
            if self._killed.is_set():
                self._future.cancel()
                break
        if self._future.cancelled():
            raise ActorUnavailable
        return self._future.result()

    async def result_async(self) -> R:
        return await asyncio.wrap_future(self._future)
