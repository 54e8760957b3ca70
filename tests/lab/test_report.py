import base64
import math
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from gateway.lab.report import BarChart, LineChart, Report, Table, show
from tests.lab.commands import configure, launched

HOSTILE = "<script>alert(1)</script> [bold]$x$ | ș"
REPORT = Report(
    HOSTILE,
    [
        HOSTILE,
        Table(HOSTILE, [HOSTILE, "n"], [[HOSTILE, 1234], ["b", math.nan]], HOSTILE),
        BarChart(HOSTILE, [HOSTILE, "b"], {HOSTILE: [1.5, 300], "z": [0, math.nan]}, "s", log=True),
        LineChart("line", "x", "y", {"a": [(0, 1), (1, 2)], "empty": []}),
    ],
)


@pytest.mark.parametrize(
    ("cell", "text"),
    [
        (None, "-"),
        (math.inf, "-"),
        (0.0, "0"),
        (0.01234, "0.0123"),
        (-12.34, "-12.3"),
        (1e6, "1,000,000"),
    ],
)
def test_numbers_are_rounded_for_reading(cell, text):
    assert show(cell) == text


def test_html_escapes_text_and_fetches_nothing():
    page = REPORT.html()
    assert "<script" not in page and "http:" not in page and "https:" not in page
    charts = [base64.b64decode(each) for each in re.findall(r"base64,([^\"]+)", page)]
    assert len(charts) == 2
    texts = list(ElementTree.fromstring(charts[0]).itertext())
    assert HOSTILE in texts and "1.50" in texts and "300" in texts


def test_other_forms_keep_the_text_as_it_is(capsys):
    REPORT.print()
    assert capsys.readouterr().out.count(HOSTILE) == 6
    assert r"\| ș | 1,234 |" in REPORT.markdown()


def test_without_the_extra_only_what_needs_it_is_refused(tmp_path):
    hide = "import sys; sys.modules.update(jinja2=None, matplotlib=None, scipy=None)"
    program = [sys.executable, "-c", f"{hide}; from gateway.cli import app; app()"]
    plan = [*program, "plan", "--config", configure(tmp_path, launched())]
    assert "163,840" in subprocess.run(plan, capture_output=True, text=True, check=True).stdout
    refused = subprocess.run([*plan, "--html", tmp_path / "a.html"], capture_output=True, text=True)
    assert refused.returncode == 2 and "spyre-gateway[lab]" in refused.stderr
