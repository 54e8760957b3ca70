import random
from datetime import date

import pytest

from gateway.config.fields import Lane
from gateway.lab.experiment.decision import breach, decide
from gateway.lab.experiment.facts import Facts
from gateway.lab.experiment.figures import geometric_interval
from gateway.lab.experiment.language import SHIPPED, find_language, shipped
from gateway.lab.experiment.stand import Run
from gateway.lab.experiment.worksheet import Stop, Threshold
from gateway.lab.workload import Arrival, Result

THRESHOLD = Threshold(metric="ttft_p50", improves_by=0.2)
ARRIVAL = Arrival(0, "acme", Lane.INTERACTIVE, (), 1, 1)
FACTS = Facts(identifiers=["AB-12345"], sums=["1,234.50"], dates=[date(2026, 3, 9)])
MONTHS = [*find_language("en").months, *find_language("ro").months]


def runs(arm, ttfts_s, kept=10, answer=1, outcome="completed"):
    return [
        Run(
            arm,
            repeat,
            "warm",
            [
                Result(ARRIVAL, each, ttft_s=ttft_s, fingerprint=answer)
                for each in ("completed", outcome)
            ],
            {"sums": [n < kept for n in range(10)]},
        )
        for repeat, ttft_s in enumerate(ttfts_s)
    ]


BASELINE, HALVED = [1, 2, 3, 4], [0.5, 1.05, 1.45, 2]


@pytest.mark.parametrize(
    ("baseline", "change", "verdict"),
    [
        (runs("baseline", BASELINE), runs("change", HALVED), "accept"),
        (runs("baseline", BASELINE), runs("change", [1, 1.9, 3.1, 4]), "reject"),
        (runs("baseline", BASELINE), runs("change", [0.2, 2.2, 1, 4]), "inconclusive"),
        (runs("baseline", BASELINE), runs("change", HALVED, kept=6), "reject"),
        (runs("baseline", BASELINE), runs("change", HALVED, outcome="http_503"), "inconclusive"),
        (runs("baseline", BASELINE, 0), runs("change", HALVED, 0), "accept"),
        (runs("baseline", BASELINE, 0), runs("change", HALVED, 0, answer=2), "inconclusive"),
    ],
)
def test_the_verdict_follows_the_interval_and_the_quality(baseline, change, verdict):
    assert decide(baseline + change, THRESHOLD).verdict == verdict


def test_stopping_conditions():
    [run] = runs("change", [9], outcome="http_503")
    assert "1 of 2" in breach(run, Stop(max_error_rate=0.4, max_duration_s=1))
    assert "9.0 s" in breach(run, Stop(max_error_rate=0.5, max_duration_s=1, max_ttft_s=5))
    assert breach(run, Stop(max_error_rate=0.5, max_duration_s=1)) is None


def test_intervals_hold_the_truth_as_often_as_they_claim():
    draws = random.Random(0)
    found = [
        geometric_interval([draws.lognormvariate(0, 1) for _ in range(3)]) for _ in range(1000)
    ]
    assert 930 < sum(each.low < 1 < each.high for each in found) < 970


@pytest.mark.parametrize(
    ("answer", "kept"),
    [
        ("AB-12345, 1,234.50 EUR, 9 March 2026.", True),
        ("Factura ab-12345 din 9 martie 2026: 1.234,50 lei", True),
        ("**AB-12345** of March 9th, 2026 comes to 1234.5", True),
        ("(AB-12345) 2026-03-09; 1\u00a0234,50", True),
        ("AB-12345 09.03.2026 EUR1'234.50", True),
        ("发票AB-12345，2026年3月9日，共1234.50元", True),
        ("AB-123456, 11,234.50 EUR, 19 March 2026.", False),
        ("AB-12354, 1,234.05 EUR, 3 September 2026.", False),
        ("AB, 123,450 EUR, 9 March 2025", False),
        ("", False),
    ],
)
def test_facts_are_recognised_however_they_are_written(answer, kept):
    assert list(FACTS.kept_in(answer, MONTHS).values()) == [[kept]] * 3


def test_an_ambiguous_date_is_not_guessed():
    assert Facts(dates=["09.03.2026", "2026-03-09"]).dates == FACTS.dates * 2
    with pytest.raises(ValueError, match="YYYY-MM-DD"):
        Facts(dates=["09/03/2026"])


def test_facts_are_found_in_supplied_text():
    found = Facts.found_in("Pay AB-12345 (1,234.50) by 09.03.2026, not 31.02.2026 or 01/02/2026.")
    assert found == FACTS


@pytest.mark.parametrize("name", shipped())
def test_a_synthetic_invoice_holds_its_own_facts(name):
    language, draws = find_language(name), random.Random(0)
    for _ in range(50):
        text, facts = language.invoice(draws, 100)
        assert 100 <= len(text.split()) < 145
        assert list(facts.kept_in(text, language.months).values()) == [[True]] * 3


def test_any_language_can_be_added(tmp_path):
    own = (SHIPPED / "en.yaml").read_text().replace("Invoice {identifier}", "Rechnung {identifier}")
    (tmp_path / "de.yaml").write_text(own)
    assert "Rechnung" in find_language(tmp_path / "de.yaml").invoice(random.Random(0), 9)[0]
