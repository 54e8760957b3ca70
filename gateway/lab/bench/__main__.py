"""`make bench`. Name parts to run only those: `make bench BENCH_ARGS="cost scale"`."""

import argparse
import json
from collections.abc import Callable, Sequence
from pathlib import Path

from gateway.lab.bench import (
    batch,
    cost,
    fleet,
    lanes,
    pauses,
    planning,
    real,
    scale,
    scenarios,
    scheduling,
    soak,
)
from gateway.lab.report import Part, Report

RESULTS = Path("build/bench")
CHARTS = Path("docs/images")
SIMULATED_STEP_S = 0.02


def simulated_lanes() -> Sequence[Part]:
    shapes = (scenarios.EXTRACTION, scenarios.RETRIEVAL, scenarios.MIXED)
    rows = lanes.measure([each.at_speed(SIMULATED_STEP_S) for each in shapes], seeds=3)
    return [lanes.table("Lanes on the simulator", rows)]


def real_lanes() -> Sequence[Part]:
    with real.engine() as engine:
        rows = lanes.measure([scenarios.REAL], seeds=3, engine=engine)
    return [lanes.table("Lanes on the real engine", rows)]


def virtual_time() -> Sequence[Part]:
    table, chart = scheduling.trade_off()
    (CHARTS / "trade-off.svg").write_text(chart.svg())
    return [scheduling.other_traffic(), table, chart, scheduling.single_figures()]


PARTS: dict[str, Callable[[], Sequence[Part]]] = {
    "lanes": simulated_lanes,
    "real": real_lanes,
    "virtual": virtual_time,
    "cost": lambda: [cost.run()],
    "pauses": lambda: pauses.run().parts,
    "scale": lambda: scale.run().parts,
    "batch": lambda: batch.run().parts,
    "replay": lambda: [planning.replay_speed()],
    "calibration": lambda: [planning.calibration()],
    "fleet": lambda: fleet.run().parts,
    "soak": lambda: soak.run().parts,
}


def draw_lanes_chart() -> None:
    """From the latest results of both lane benchmarks, which may have been run apart."""
    saved = {"real vLLM on a CPU": RESULTS / "real.json", "simulated": RESULTS / "lanes.json"}
    if all(path.exists() for path in saved.values()):
        rows = [
            [f"{row[0]}, {kind}", *row[1:]]
            for kind, path in saved.items()
            for row in json.loads(path.read_text())[0]
        ]
        (CHARTS / "lanes.svg").write_text(lanes.chart(rows).svg())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    names = parser.parse_args().parts or list(PARTS)
    if unknown := set(names) - set(PARTS):
        parser.error(f"unknown part: {', '.join(unknown)}")
    for folder in (RESULTS, CHARTS):
        folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        print(f"Running {name}...", flush=True)
        report = Report(name, PARTS[name]())
        report.print()
        tables = [part.rows for part in report.parts if hasattr(part, "rows")]
        (RESULTS / f"{name}.json").write_text(json.dumps(tables))
        (RESULTS / f"{name}.md").write_text(report.markdown())
        (RESULTS / f"{name}.html").write_text(report.html())
    draw_lanes_chart()


if __name__ == "__main__":
    main()
