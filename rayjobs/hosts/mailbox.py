"""The actor between a gang and whoever gives it work. It holds only bytes, so it starts without importing torch."""

import asyncio
import contextlib
import math
import time
from typing import Any

IDLE_SECONDS = 20
BEAT_SECONDS = 2


class Mailbox:
    """A request stays until it is answered, so workers that replace lost ones pick it up again."""

    def __init__(self, restarts: int) -> None:
        self.restarts = restarts
        self.attempts = 0
        self.number = 0
        self.request: tuple[bytes, bytes] | None = None
        self.reply: asyncio.Future[bytes | str] | None = None
        self.arrived = asyncio.Event()
        self.ended: str | None = None
        self.starts = 0
        self.beaten = -math.inf
        self.trainer: Any = None
        self.introduced = asyncio.Event()

    async def ask(self, job: bytes, instruction: bytes) -> bytes | str:
        """The workers' reply, or why there will be none."""
        if self.ended is not None:
            return self.ended
        self._resolve("a newer request replaced it")
        self.number, self.attempts = self.number + 1, 0
        self.request, self.reply = (job, instruction), asyncio.get_running_loop().create_future()
        self.arrived.set()
        return await self.reply

    async def start(self) -> int:
        """Workers have started. Returns how many groups came before them."""
        self.starts, self.attempts = self.starts + 1, self.attempts + 1
        if self.attempts > self.restarts + 1:
            self._resolve(
                f"the workers were lost {self.attempts - 1} times in a row. They may be running out of memory."
            )
        return self.starts - 1

    async def beat(self) -> None:
        self.beaten = time.monotonic()

    async def serving(self) -> bool:
        """Whether there are workers now."""
        return time.monotonic() - self.beaten < 4 * BEAT_SECONDS

    async def introduce(self, controller: Any) -> None:
        self.trainer = controller
        self.introduced.set()

    async def controller(self) -> Any:
        await self.introduced.wait()
        return self.trainer

    async def exchange(self, number: int, reply: bytes | None) -> tuple[int, bytes, bytes] | bool:
        """Answer request `number`, and wait for the next. True means none came for a while, and False to quit."""
        if reply is not None and number == self.number:
            self._resolve(reply)
        if self.request is None and self.ended is None:
            self.arrived.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.arrived.wait(), IDLE_SECONDS)
        return (self.number, *self.request) if self.request else self.ended is None

    async def end(self, reason: str) -> None:
        self.ended = reason if self.ended is None else self.ended
        self._resolve(self.ended)
        self.arrived.set()

    def _resolve(self, reply: bytes | str) -> None:
        if self.reply and not self.reply.done():
            self.reply.set_result(reply)
        self.request = None
