"""The actor between a gang and whoever gives it work. It holds only bytes, so it starts without importing torch."""

import asyncio
import contextlib

IDLE_SECONDS = 20


class Mailbox:
    """A request stays until it is answered, so workers that replace lost ones pick it up again."""

    def __init__(self) -> None:
        self.number = 0
        self.request: tuple[bytes, bytes] | None = None
        self.reply: asyncio.Future[bytes | str] | None = None
        self.arrived = asyncio.Event()
        self.ended: str | None = None
        self.starts = 0

    async def ask(self, job: bytes, instruction: bytes) -> bytes | str:
        """The workers' reply, or why there will be none."""
        if self.ended is not None:
            return self.ended
        self._resolve("a newer request replaced it")
        self.number += 1
        self.request, self.reply = (job, instruction), asyncio.get_running_loop().create_future()
        self.arrived.set()
        return await self.reply

    async def start(self) -> int:
        """Workers have started. Returns how many groups came before them."""
        self.starts += 1
        return self.starts - 1

    async def started(self) -> bool:
        return self.starts > 0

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
