"""The dashboards and alerts, on a real Prometheus."""

import asyncio
import json
import math
import re
import runpy
from contextlib import suppress

import httpx
import pytest

from tests.deploy.programs import DEPLOY, ROOT, find, read_yaml, run, running
from tests.harness import BACKGROUND, free_port, simulated, spec, words

MONITORING = DEPLOY / "monitoring"
RULES = read_yaml(MONITORING / "alerts.yaml")["groups"][0]["rules"]
BOARDS = [json.loads(each.read_text()) for each in MONITORING.glob("grafana/dashboards/*.json")]
VARIABLES = {"$model": ".+", "$tenant": ".+", "$__rate_interval": "5m", "$__range": "1h"}
ROUNDS = 60

PEOPLE, DOCUMENTS = 'model="m",lane="interactive"', 'model="m",lane="background"'
TTFT = "gateway_time_to_first_token_seconds_bucket"
ENGINE, GATEWAY = 'engine="e",job="spyre-gateway"', 'up{job="spyre-gateway"}'
# A busy, healthy site, a sample a minute: a deep background queue that moves, and many yields.
HEALTHY = {
    GATEWAY: "1x60",
    f"gateway_engine_up{{{ENGINE}}}": "1x60",
    f"gateway_engine_isolated{{{ENGINE}}}": "1x60",
    f"gateway_engine_leaking{{{ENGINE}}}": "0x60",
    f'{TTFT}{{{PEOPLE},le="10.0"}}': "0+10x60",
    f'{TTFT}{{{PEOPLE},le="25.0"}}': "0+10x60",
    f'{TTFT}{{{PEOPLE},le="+Inf"}}': "0+10x60",
    f'{TTFT}{{{DOCUMENTS},le="10.0"}}': "0x60",
    f'{TTFT}{{{DOCUMENTS},le="25.0"}}': "0+10x60",
    f'{TTFT}{{{DOCUMENTS},le="+Inf"}}': "0+10x60",
    f'gateway_requests_total{{{PEOPLE},outcome="completed"}}': "0+10x60",
    f'gateway_requests_total{{{PEOPLE},outcome="rate_limited"}}': "0+5x60",
    f'gateway_requests_total{{{DOCUMENTS},outcome="completed"}}': "0+10x60",
    f"gateway_oldest_queued_seconds{{{DOCUMENTS}}}": "1500x60",
    f"gateway_request_preemptions_count{{{DOCUMENTS}}}": "0+10x60",
    f'gateway_preemptions_total{{{DOCUMENTS},kind="yield"}}': "0+30x60",
}
FAULTS = {
    "SpyreSlowFirstToken": {f'{TTFT}{{{PEOPLE},le="10.0"}}': "0+8x60"},
    "SpyreRequestsRefused": {
        f'gateway_requests_total{{{PEOPLE},outcome="queue_timeout"}}': "0+2x60"
    },
    "SpyreBackgroundStarved": {
        f'gateway_requests_total{{{DOCUMENTS},outcome="completed"}}': "7x60"
    },
    "SpyreFrequentPreemption": {f'gateway_preemptions_total{{{DOCUMENTS},kind="pause"}}': "0+2x60"},
    "SpyreEngineDown": {f"gateway_engine_up{{{ENGINE}}}": "1x50 0x9"},
    "SpyreNoEngines": {f"gateway_engine_up{{{ENGINE}}}": "_x61"},
    "SpyreEngineLeaking": {f"gateway_engine_leaking{{{ENGINE}}}": "0x50 1 0x8"},
    "SpyreIsolationFailed": {
        f"gateway_engine_up{{{ENGINE}}}": "0x60",
        f"gateway_engine_isolated{{{ENGINE}}}": "0x60",
    },
    "SpyreGatewayDown": {GATEWAY: "1x50 0x9"},
}


def test_generated_files_are_current():
    generated = runpy.run_path(str(MONITORING / "generate.py"))["generate"]()
    assert len(generated) == 3
    for path, text in generated.items():
        assert path.read_text() == text, "run deploy/monitoring/generate.py"


@pytest.mark.parametrize("alert", [None, *(each["alert"] for each in RULES)])
def test_each_fault_fires_its_alert_and_no_other(alert, tmp_path):
    series = HEALTHY | (FAULTS[alert] if alert else {})
    firing = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "60m",
        "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else [],
    }
    case = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [firing],
    }
    path = tmp_path / "test.yaml"
    path.write_text(json.dumps({"rule_files": [str(MONITORING / "alerts.yaml")], "tests": [case]}))
    assert "SUCCESS" in run(find("promtool"), "test", "rules", path)


def test_each_alert_links_to_an_entry_that_names_it():
    for rule in RULES:
        page, _, anchor = rule["annotations"]["runbook_url"].partition("#")
        sections = [each.partition("\n") for each in (ROOT / page).read_text().split("\n## ")]
        entries = {title.lower().replace(" ", "-"): body for title, _, body in sections}
        assert rule["alert"] in entries[anchor]


def queries():
    """Every panel's and variable's query, and every metric that an alert reads."""
    found = set(re.findall(r"\bgateway_\w+", " ".join(each["expr"] for each in RULES)))
    for board in BOARDS:
        found |= {each["expr"] for panel in board["panels"] for each in panel.get("targets", ())}
        for variable in board["templating"]["list"][1:]:
            metric, label = re.fullmatch(
                r"label_values\((\w+), (\w+)\)", variable["query"]
            ).groups()
            found.add(f'{metric}{{{label}!=""}}')
    return {re.sub(r"\$\w+", lambda name: VARIABLES[name[0]], each) for each in found}


async def load(site):
    """More documents than seats, chats among them, a repeated prompt and a refusal."""
    document = {"headers": BACKGROUND, "name": "globex", "max_tokens": 60, "ignore_eos": True}
    documents = asyncio.gather(*(site.chat(words(300), **document) for _ in range(8)))
    for max_tokens in (8, None, 5000):
        await site.chat(words(300, seed=1), max_tokens=max_tokens)
    await documents


async def has_data(prometheus, query):
    with suppress(httpx.TransportError):  # it is still starting
        reply = await prometheus.get("/api/v1/query", params={"query": query})
        assert reply.status_code in (200, 503), reply.text
        results = reply.json()["data"]["result"] if reply.is_success else []
        return any(math.isfinite(float(each["value"][1])) for each in results)
    return False


async def test_every_query_returns_data_under_load(tmp_path):
    settings, address = read_yaml(MONITORING / "prometheus.yaml"), f"127.0.0.1:{free_port()}"
    settings |= {"global": {"scrape_interval": "500ms"}, "rule_files": []}
    async with simulated(spec(max_batch_size=2)) as site:
        target = site.gateway.admin_url.removeprefix("http://")
        settings["scrape_configs"][0]["static_configs"][0]["targets"] = [target]
        (tmp_path / "prometheus.yml").write_text(json.dumps(settings))
        prometheus, empty = site.client(f"http://{address}"), queries()
        assert len(empty) > 40
        with running(find("prometheus"), *prometheus_options(tmp_path, address)):
            for _ in range(ROUNDS):
                await load(site)
                empty = {query for query in empty if not await has_data(prometheus, query)}
                if not empty:
                    break
            assert await has_data(prometheus, f"{GATEWAY} == 1")
    assert not empty


def prometheus_options(folder, address):
    return [
        f"--config.file={folder}/prometheus.yml",
        f"--storage.tsdb.path={folder}/data",
        f"--web.listen-address={address}",
    ]
