"""How quickly `plan` replays a day, and how well it predicts a real engine."""

import asyncio
import tempfile
import time
from pathlib import Path
from typing import Any

from gateway.config.fields import Lane
from gateway.config.load import load_config
from gateway.lab import load, processes
from gateway.lab.bench import real
from gateway.lab.machine import shape_of
from gateway.lab.plan.planner import Question, make_plan
from gateway.lab.plan.ranking import Goal, Trial
from gateway.lab.plan.split import Policy, Speed, Unit, name_of
from gateway.lab.report import Cell, Table, show
from gateway.lab.workload import Traffic, generate
from gateway.simulator.model import EngineSpec

DAY_S = 86_400
REQUESTS = 100_000

_BULK: dict[str, Any] = {"tenant": "globex", "lane": Lane.BACKGROUND}
_SHORT = shape_of(EngineSpec(max_model_len=3072, max_batch_size=16))
_LONG = shape_of(EngineSpec(max_model_len=32768, max_batch_size=32, blocks=8192))
_QUICK = Speed(step_s=0.05, chunk_s=0.2, source="given")
SPLITS = (
    [Unit(1, _SHORT)],
    [Unit(4, _LONG)],
    [Unit(4, _LONG, _QUICK)],
    [Unit(1, _SHORT, _QUICK)] * 2,
    [Unit(1, _SHORT)] * 4,
    [Unit(1, _SHORT)] * 8,
)


def replay_speed() -> Table:
    chats, documents, per_s = REQUESTS * 7 // 10, REQUESTS * 3 // 10, REQUESTS / DAY_S
    day = [
        _traffic(chats, 0.7 * per_s, (200, 1000), (20, 200), prefix_tokens=128, prefixes=8),
        _traffic(documents, 0.3 * per_s, (1000, 2400), (100, 400), **_BULK),
    ]
    trial = Trial(generate(day), Goal(5, Lane.INTERACTIVE), Policy())
    rows: list[list[Cell]] = []
    for units in SPLITS:
        began = time.process_time()
        failed = sum(trial.predict(units, configured=True).failed.values())
        taken_s, speed = time.process_time() - began, units[0].speed
        rows.append(
            [name_of(units), speed.step_s, speed.chunk_s, chats + documents - failed, taken_s]
        )
    columns = ["Split", "Step (s)", "Chunk (s)", "Completed", "Replay (CPU s)"]
    return Table(f"Replaying a day of {REQUESTS:,} requests", columns, rows)


def calibration() -> Table:
    """Timings come from one run's log. Of the other's, the prediction gets only the traffic."""
    first = [
        _traffic(12, 0.3, (60, 400), (8, 20)),
        _traffic(1, 0.1, (400, 600), (8, 16), **_BULK),
    ]
    second = [
        _traffic(20, 0.35, (100, 300), (6, 16)),
        _traffic(2, 0.1, (400, 700), (6, 12), **_BULK),
    ]
    with (
        tempfile.TemporaryDirectory() as folder,
        processes.gateway(_settings()) as server,
    ):
        logs = [Path(folder, "first.log"), Path(folder, "second.log")]
        for mix, log in zip((first, second), logs, strict=True):
            _record(server, mix, log)
        return _compare(server.config_file, *logs)


def _traffic(
    count: int, per_s: float, prompt: tuple[int, int], output: tuple[int, int], **more: Any
) -> Traffic:
    return Traffic(count=count, per_s=per_s, prompt_tokens=prompt, output_tokens=output, **more)


def _settings() -> dict[str, Any]:
    launch = {"model_path": real.MODEL, "cpu": True, "port": processes.free_port()}
    return {
        "engines": [{"name": "real", "model": "real", **real.SHAPE, "launch": launch}],
        "telemetry": {"log_prefix_digests": True},
    }


def _record(server: processes.GatewayServer, mix: list[Traffic], log: Path) -> None:
    start = server.output.stat().st_size
    target = load.Target(server.url, "real", load.gateway_headers(server.keys))
    asyncio.run(load.send_all(target, generate(mix)))
    time.sleep(0.5)  # records are written in batches
    log.write_bytes(server.output.read_bytes()[start:])


def _compare(config_file: Path, first: Path, second: Path) -> Table:
    config = load_config(config_file)
    taught = make_plan(config, Question(log=first, rank=False, offline=True)).traffic
    assert taught
    speed = taught.timings["real"]
    asked = Question(
        log=second,
        rank=False,
        offline=True,
        step_s=speed.step_s,
        step_token_s=speed.step_token_s,
        chunk_s=speed.chunk_s,
    )
    forecast = make_plan(config, asked).traffic
    assert forecast
    rows: list[list[Cell]] = []
    for lane, figures in forecast.ranking[0].lanes.items():
        for rank, predicted in (("p50", figures.ttft_p50_s), ("p95", figures.ttft_p95_s)):
            seen = forecast.logged_ttft_s[lane][rank]
            rows.append(
                [lane, figures.requests, rank, seen, predicted, 100 * (predicted / seen - 1)]
            )
    return Table(
        "TTFT on real vLLM on the CPU, predicted from another run",
        ["Lane", "Requests", "Percentile", "Measured (s)", "Predicted (s)", "Error %"],
        rows,
        f"The other run had {taught.requests} requests, and gave a step of {show(speed.step_s)} s, "
        f"{show(1000 * speed.step_token_s)} s more for 1,000 tokens held, and a chunk of "
        f"{show(speed.chunk_s)} s.",
    )
