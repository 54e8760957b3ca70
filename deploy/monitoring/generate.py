"""Writes the Grafana dashboards and OpenShift's copy of the alerts.

.venv/bin/python deploy/monitoring/generate.py
"""

import textwrap
from itertools import count
from pathlib import Path

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as styles
from grafana_foundation_sdk.models import dashboard as models

HERE = Path(__file__).resolve().parent
SOURCE = models.DataSourceRef(type_val="prometheus", uid="${source}")
MODEL = 'model=~"$model"'
CALLER = f'{MODEL}, tenant=~"$tenant"'
PEOPLE = 'lane="interactive"'

Queries = dict[str, str]  # by legend
Panels = list[timeseries.Panel | stat.Panel]


def series(metric: str, *filters: str) -> str:
    return f"gateway_{metric}{{{', '.join((CALLER, *filters))}}}"


def rate(metric: str, by: str, *filters: str) -> str:
    return f"sum by ({by}) (rate({series(metric, *filters)}[$__rate_interval]))"


def total(metric: str, by: str, *filters: str) -> str:
    """Over the whole period shown."""
    return f"sum by ({by}) (increase({series(metric, *filters)}[$__range]))"


def quantile(share: float, metric: str, by: str, *filters: str) -> str:
    return f"histogram_quantile({share}, {rate(f'{metric}_bucket', f'{by}, le', *filters)})"


def reuse(by: str) -> str:
    prompts = rate("tokens_total", by, 'type="prompt"')
    return f"{rate('cached_tokens_total', by)} / {prompts}"


def targets(queries: Queries) -> list[prometheus.Dataquery]:
    return [
        prometheus.Dataquery().ref_id(chr(ord("A") + index)).expr(query).legend_format(legend)
        for index, (legend, query) in enumerate(queries.items())
    ]


def graph(title: str, about: str, unit: str, queries: Queries) -> timeseries.Panel:
    legend = common.VizLegendOptions().show_legend(True).placement(styles.LegendPlacement.BOTTOM)
    panel = timeseries.Panel().title(title).description(about).unit(unit).min(0).span(8).height(8)
    panel.legend(legend.display_mode(styles.LegendDisplayMode.LIST)).fill_opacity(10)
    return panel.datasource(SOURCE).targets([each.range() for each in targets(queries)])


def figure(title: str, unit: str, queries: Queries, red_from: float | None = None) -> stat.Panel:
    steps = [models.Threshold(color="green" if red_from else "text")]
    steps += [models.Threshold(value=red_from, color="red")] if red_from else []
    panel = stat.Panel().title(title).unit(unit).span(6).height(5)
    panel.thresholds(dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(steps))
    panel.reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
    panel.text_mode(styles.BigValueTextMode.VALUE_AND_NAME)
    return panel.datasource(SOURCE).targets([each.instant() for each in targets(queries)])


def choice(label: str, metric: str) -> dashboard.QueryVariable:
    variable = dashboard.QueryVariable(label).datasource(SOURCE)
    variable.query(f"label_values({metric}, {label})").multi(True).include_all(True).all_value(".+")
    variable.current(models.VariableOption(text="All", value="$__all"))
    return variable.refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)


def board(uid: str, title: str, since: str, rows: dict[str, Panels]) -> dashboard.Dashboard:
    built = dashboard.Dashboard(title).uid(uid).tags(["spyre-gateway"]).time(since, "now")
    built.refresh("30s").tooltip(models.DashboardCursorSync.CROSSHAIR)
    built.with_variable(dashboard.DatasourceVariable("source").type("prometheus"))
    built.with_variable(choice("model", "gateway_queued_requests"))
    built.with_variable(choice("tenant", "gateway_requests_total"))
    ids = count(1)
    for name, panels in rows.items():
        built.with_row(dashboard.Row(name).id(next(ids)))
        for panel in panels:
            built.with_panel(panel.id(next(ids)))
    return built


def waits() -> Panels:
    ttft = "time_to_first_token_seconds"
    queued = f"sum by (lane) (gateway_queued_requests{{{MODEL}}})"
    oldest = f"max by (lane) (gateway_oldest_queued_seconds{{{MODEL}}})"
    return [
        figure(
            "Interactive first token, p95",
            "s",
            {"{{model}}": quantile(0.95, ttft, "model", PEOPLE)},
            red_from=10,
        ),
        figure("Waiting now", "short", {"{{lane}}": queued}),
        figure("Longest wait now", "s", {"{{lane}}": oldest}),
        figure("Engines not serving", "short", {"engines": "sum(1 - gateway_engine_up)"}, 1),
        graph(
            "Time to first token, by lane",
            "From arrival at the gateway. Background work is meant to wait.",
            "s",
            {f"{{{{lane}}}} p{p}": quantile(p / 100, ttft, "lane") for p in (50, 95)},
        ),
        graph(
            "Interactive time to first token, p95 by tenant",
            "One slow tenant usually has long prompts, or is over its fair share.",
            "s",
            {"{{tenant}}": quantile(0.95, ttft, "tenant", PEOPLE)},
        ),
        graph(
            "Time per output token, p95",
            "Other requests' prefill chunks and the engine's pauses slow an answer down.",
            "s",
            {"{{lane}}": quantile(0.95, "time_per_output_token_seconds", "lane")},
        ),
    ]


def causes() -> Panels:
    own_count = "sum by (engine, kind) (rate(gateway_engine_preemptions_total[$__rate_interval]))"
    return [
        graph(
            "Queue time, p95",
            "The part of the time to first token spent in the gateway.",
            "s",
            {"{{lane}}": quantile(0.95, "queue_seconds", "lane")},
        ),
        graph(
            "What held them",
            "Seconds waited per second, counted when a request ends. Seats: batch size. "
            "Blocks and volume: context length. Prefill: cards. Fair share: another tenant.",
            "short",
            {"{{lane}}: {{cause}}": rate("wait_seconds_total", "lane, cause")},
        ),
        graph(
            "Requests waiting",
            "The gateway holds the queue, so the engine's own stays all but empty.",
            "short",
            {"{{model}} {{lane}}": f"gateway_queued_requests{{{MODEL}}}"},
        ),
        graph(
            "Yields, pauses and preemptions",
            "A yield is background work making room, and is normal. The others are the engine's.",
            "ops",
            {"{{lane}}: {{kind}}": rate("preemptions_total", "lane, kind")},
        ),
        graph(
            "Pauses and preemptions, by the engine's count",
            "Includes requests that did not come through the gateway.",
            "ops",
            {"{{engine}}: {{kind}}": own_count},
        ),
        graph(
            "Tokens computed again, per second",
            "What yields and preemptions cost.",
            "short",
            {"{{lane}}": rate("recomputed_tokens_total", "lane")},
        ),
    ]


def engines() -> Panels:
    host_hits = "rate(gateway_engine_host_cache_hit_tokens_total[$__rate_interval])"
    return [
        graph(
            "KV blocks, reserved against used",
            "Spyre reserves prompt + max_tokens but reports only what is in use. A wide gap "
            "means that max_tokens is too generous, or missing.",
            "short",
            {
                "{{engine}} total": "sum by (engine) (gateway_kv_blocks)",
                "{{engine}} reserved": 'gateway_kv_blocks{state="reserved"}',
                "{{engine}} reserved without max_tokens": "gateway_kv_blocks_open_ended",
                "{{engine}} used": "gateway_kv_blocks_used",
            },
        ).span(12),
        graph(
            "Seats",
            "Places in the batch.",
            "short",
            {
                "{{engine}} total": "sum by (engine) (gateway_seats)",
                "{{engine}} taken": 'gateway_seats{state="reserved"}',
            },
        ).span(12),
        graph(
            "Prefix reuse",
            "The share of prompt tokens found in the cache.",
            "percentunit",
            {"{{lane}}": reuse("lane")},
        ),
        graph(
            "Host cache hits, tokens per second",
            "Prompt tokens loaded from host memory. Always zero on Spyre, which has no such cache.",
            "short",
            {"{{engine}}": host_hits},
        ),
        graph(
            "Engine state",
            "1 is yes. The status page says why an engine is not serving.",
            "short",
            {
                "{{engine}} serving": "gateway_engine_up",
                "{{engine}} leaking": "gateway_engine_leaking",
                "{{engine}} failed isolation": "1 - gateway_engine_isolated",
            },
        ),
    ]


def use_in_period() -> Panels:
    sums = {
        "Requests": total("requests_total", "tenant"),
        "Prompt tokens": total("tokens_total", "tenant", 'type="prompt"'),
        "Of those, cached": total("cached_tokens_total", "tenant"),
        "Completion tokens": total("tokens_total", "tenant", 'type="completion"'),
    }
    return [figure(title, "short", {"{{tenant}}": query}) for title, query in sums.items()]


def use_over_time() -> Panels:
    return [
        graph(
            "Requests",
            "Counted when they end.",
            "reqps",
            {"{{tenant}} {{lane}}": rate("requests_total", "tenant, lane")},
        ),
        *(
            graph(
                f"{kind.capitalize()} tokens per second",
                "Counted when a request ends.",
                "short",
                {"{{tenant}} {{lane}}": rate("tokens_total", "tenant, lane", f'type="{kind}"')},
            )
            for kind in ("prompt", "completion")
        ),
        graph(
            "Requests that did not complete",
            "rate_limited is the tenant's own quota. queue_timeout is a lack of room.",
            "reqps",
            {
                "{{tenant}}: {{outcome}}": rate(
                    "requests_total", "tenant, outcome", 'outcome!="completed"'
                )
            },
        ),
        graph(
            "Prefix reuse",
            "Low reuse often means that a prompt starts with something that changes.",
            "percentunit",
            {"{{tenant}}": reuse("tenant")},
        ),
        graph(
            "Requests without max_tokens",
            "On Spyre each reserves the whole context. Set the tenant's default_max_tokens.",
            "reqps",
            {"{{tenant}}": rate("open_ended_requests_total", "tenant")},
        ),
    ]


def prometheus_rule() -> str:
    rules = (HERE / "alerts.yaml").read_text()
    return (
        "# Generated from deploy/monitoring/alerts.yaml by generate.py beside it.\n"
        "apiVersion: monitoring.coreos.com/v1\nkind: PrometheusRule\n"
        "metadata:\n  name: spyre-gateway\nspec:\n"
    ) + textwrap.indent(rules[rules.index("groups:") :], "  ")


def generate() -> dict[Path, str]:
    waiting = {"Are people waiting?": waits(), "Why?": causes(), "Engines": engines()}
    use = {"In this period": use_in_period(), "Over time": use_over_time()}
    boards = {
        "waiting": board("spyre-waiting", "Are people waiting, and why?", "now-3h", waiting),
        "tenants": board("spyre-tenants", "Use by tenant", "now-24h", use),
    }
    encoder = JSONEncoder(sort_keys=True, indent=2)
    return {HERE.parent / "openshift/base/prometheus-rule.yaml": prometheus_rule()} | {
        HERE / f"grafana/dashboards/{name}.json": encoder.encode(each.build()) + "\n"
        for name, each in boards.items()
    }


if __name__ == "__main__":
    for path, text in generate().items():
        path.write_text(text)
