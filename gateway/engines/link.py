"""The gateway's hold on one run of an engine. A restart brings a new one, with an empty ledger."""

import asyncio
import time

from gateway.engines.client import EngineClient
from gateway.engines.probe import Findings
from gateway.engines.readings import read_metrics
from gateway.engines.vitals import Vitals
from gateway.scheduling.ledger import Ledger

CONFIRM_TIMEOUT_S = 1


class Link:
    def __init__(
        self, client: EngineClient, name: str, findings: Findings, hang_timeout_s: float
    ) -> None:
        self.client = client
        self.ledger = Ledger(name, findings.shape, findings.can_abort)
        self.vitals = Vitals(self.ledger, hang_timeout_s, time.monotonic())
        self.replaced = False
        self._reading: asyncio.Task[None] | None = None
        if findings.verdict.chunk_s:
            self.ledger.timing.observe_chunk(findings.verdict.chunk_s)
        for step_s in findings.verdict.steps_s:
            self.ledger.timing.observe_step(step_s, findings.verdict.prompt_tokens)

    @property
    def idle(self) -> bool:
        return not self.ledger.running

    async def read(self) -> None:
        """Refresh the metrics, waiting only briefly: admission never depends on them."""
        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(self._read())
        await asyncio.wait([self._reading], timeout=CONFIRM_TIMEOUT_S)

    async def interrupted_since(self, count: float, missed_at: float) -> bool:
        """Whether the engine's count of pauses and preemptions has passed `count`."""
        if self.vitals.readings.interruptions <= count and self.vitals.read_at < missed_at:
            await self.read()
        return self.vitals.readings.interruptions > count

    async def _read(self) -> None:
        if readings := await read_metrics(self.client):
            self.replaced |= self.vitals.restarted(readings)
            self.vitals.update(readings, time.monotonic())
