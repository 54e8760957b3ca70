"""One run of a launched engine: its process group, and what it prints."""

import asyncio
import logging
import os
import re
import secrets
import signal
import socket
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from subprocess import DEVNULL, PIPE, STDOUT

from gateway.engines.launch import LaunchPlan
from gateway.engines.probe import EngineDownError

STOP_GRACE_S = 10
POLL_S = 0.05
# Its input closes however the gateway dies, and it then frees the cards.
_REAPER = 'read line; kill -s KILL -- "-$0"'
_SALT = re.compile(r"[0-9a-f]{64}")
_ERROR = re.compile(r"\b\w*(Error|Exception)\b:|\berror:")

output_log = logging.getLogger("gateway.engine_output")


class EngineProcess:
    def __init__(self, plan: LaunchPlan, process: asyncio.subprocess.Process, key: str) -> None:
        self.url = f"http://127.0.0.1:{plan.port}"
        self.api_key = key
        self.last_lines: deque[str] = deque(maxlen=40)
        self._errors: deque[str] = deque(maxlen=4)
        self._name = plan.engine.name
        self._process = process
        self._reading = asyncio.create_task(self._read_output())

    @property
    def exit_status(self) -> int | None:
        return self._process.returncode

    def own_error(self) -> str:
        """The cause usually comes first, and then errors that only pass it on."""
        return "\n".join(self._errors or list(self.last_lines)[-10:])

    async def _read_output(self) -> None:
        assert self._process.stdout
        partial = ""
        while received := await self._process.stdout.read(65536):
            *lines, partial = re.split(
                "[\r\n]", partial[-65536:] + received.decode(errors="replace")
            )
            for line in lines:
                self._note(line)
        self._note(partial)

    def _note(self, line: str) -> None:
        line = _SALT.sub("[redacted]", line).replace(self.api_key, "[redacted]").rstrip()
        if line:
            self.last_lines.append(line)
            if _ERROR.search(line):
                self._errors.append(line[:1000])
            output_log.info("[%s] %s", self._name, line)

    async def stop(self) -> None:
        """End the whole group: workers that outlive their server keep the cards."""
        try:
            self._signal(signal.SIGTERM)
            with suppress(TimeoutError):
                async with asyncio.timeout(STOP_GRACE_S):
                    while self.exit_status is None:
                        await asyncio.sleep(POLL_S)
        finally:
            self._signal(signal.SIGKILL)
        # Its output closes when the last of the group has gone.
        await asyncio.wait([self._reading], timeout=STOP_GRACE_S)
        self._reading.cancel()

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)


@asynccontextmanager
async def run_engine(plan: LaunchPlan) -> AsyncIterator[EngineProcess]:
    plan = replace(
        plan, port=plan.launch.port or _free(plan.port), master_port=_free(plan.master_port)
    )
    key = secrets.token_urlsafe(32)
    process = await _start(plan, key)
    engine, reaper = EngineProcess(plan, process, key), None
    try:
        reaper = await asyncio.create_subprocess_exec(
            *("/bin/sh", "-c", _REAPER, str(process.pid)),
            stdin=PIPE,
            stdout=DEVNULL,
            stderr=DEVNULL,
            start_new_session=True,
        )
        yield engine
    finally:
        await engine.stop()
        if reaper and reaper.returncode is None:
            reaper.kill()
            await reaper.wait()


async def _start(plan: LaunchPlan, key: str) -> asyncio.subprocess.Process:
    try:
        return await asyncio.create_subprocess_exec(
            *plan.command(),
            env=os.environ | plan.environment(key),
            stdin=DEVNULL,
            stdout=PIPE,
            stderr=STDOUT,
            start_new_session=True,
        )
    except OSError as error:  # uvloop's names no file
        raise EngineDownError(
            f"cannot run `{plan.program[0]}`: {error.strerror}. "
            "Install the `engine` extra, or set `launch.command`"
        ) from None


def _free(port: int) -> int:
    """This port, or another if something holds it."""
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
