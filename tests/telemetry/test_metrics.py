from prometheus_client.parser import text_string_to_metric_families

from gateway.telemetry.metrics import RequestMetrics
from gateway.telemetry.record import Record

MODEL = 'a "model" \\ 100% @ţară'


def scrape(metrics):
    families = text_string_to_metric_families(b"".join(metrics.page()).decode())
    return [sample for family in families for sample in family.samples]


def observed(*waits, tenant="acme", metrics=None):
    metrics = metrics or RequestMetrics()
    for queue_s in waits:
        labels = {"tenant": tenant, "model": MODEL, "lane": "background"}
        metrics.observe(Record(request_id="", route="", queue_s=queue_s, **labels))
    return metrics


def test_prometheus_reads_cumulative_buckets_and_any_model_name():
    samples = [each for each in scrape(observed(0.05, 0.7, 9999)) if "queue_seconds" in each.name]
    values = {each.labels.get("le", each.name.rpartition("_")[2]): each.value for each in samples}
    expected = {"0.05": 1, "0.5": 1, "1.0": 2, "1800.0": 2, "+Inf": 3, "count": 3, "sum": 9999.75}
    assert expected.items() <= values.items()
    assert {each.labels["model"] for each in samples} == {MODEL}


def test_a_forgotten_tenant_leaves_no_series():
    metrics = observed(1, tenant="acme2", metrics=observed(1))
    metrics.forget("acme")
    assert {each.labels["tenant"] for each in scrape(metrics)} == {"acme2"}
