import asyncio
import random

import pytest

from gateway.lab.isolation.trials import Role, Sample, shuffled_calls
from gateway.lab.isolation.verdict import judge
from gateway.simulator.faults import Faults
from gateway.simulator.server import serve
from tests.harness import attached, entry, free_port, simulated, spec, tenant, until
from tests.lab.commands import answer, configure, launched, refusal

KEYS = ("--key", "key-acme", "--key", "key-globex")


async def audit(site, *options, status=0):
    words = "verify-isolation", "--url", site.url, *KEYS, "--samples", 8, "--prompt-tokens", 380
    return await asyncio.to_thread(answer, *words, *options, status=status)


def trials(same_s, other_s, other_engine="a", count=20):
    """From an engine that does not report cached tokens. A cold call takes a second."""
    noise = random.Random(1)
    roles = {Role.COLD: (1, "a"), Role.SAME: (same_s, "a"), Role.OTHER: (other_s, other_engine)}
    return [
        {
            r: Sample(noise.gauss(s, 0.1), None, 400, engine, None)
            for r, (s, engine) in roles.items()
        }
        for _ in range(count)
    ]


@pytest.mark.parametrize(
    ("measured", "verdict"),
    [
        (trials(0.5, 1), "pass"),
        (trials(0.5, 1.5), "pass"),
        (trials(0.5, 0.5), "fail"),
        (trials(1, 1), "inconclusive"),
        (trials(0.5, 1, other_engine="b"), "inconclusive"),
        (trials(0.5, 1, count=3) + trials(0.5, 1, other_engine="b"), "inconclusive"),
    ],
)
def test_timing_alone_can_decide(measured, verdict):
    assert judge(measured, "m").verdict == verdict


def test_calls_are_shuffled_but_each_prompt_is_primed_first():
    orders = {tuple(shuffled_calls([0, 1])) for _ in range(200)}
    assert len(orders) > 20
    for order in orders:
        assert len(set(order)) == 6
        assert all(next(role for n, role in order if n == each) is Role.COLD for each in (0, 1))


async def test_it_passes_where_tenants_are_apart(tmp_path):
    async with simulated() as site:
        found = await audit(site, "--html", tmp_path / "report.html")
    hits = {role: group["cache_hits"] for role, group in found["groups"].items()}
    assert hits == {"cold": 0, "same tenant": 8, "other tenant": 0}
    assert (found["verdict"], found["tenants"]) == ("pass", ["acme", "globex"])
    page = (tmp_path / "report.html").read_text()
    assert "Isolation: pass" in page and "key-acme" not in page + str(found)


async def test_it_fails_when_the_engine_begins_to_ignore_the_salt():
    async with simulated() as site:
        site.sim.faults.ignore_salt = True
        found = await audit(site, status=1)
    assert (found["verdict"], found["groups"]["other tenant"]["cache_hits"]) == ("fail", 8)


async def test_it_fails_when_the_gateway_has_already_caught_the_engine():
    async with (
        serve(spec(), faults=Faults(ignore_salt=True)) as sim,
        attached([entry(sim)], ready=False) as site,
    ):
        await until(lambda: site.engine.findings)
        found = await audit(site, status=1)
    assert found["verdict"] == "fail" and "ignores `cache_salt`" in found["reason"]


async def test_it_fails_for_tenants_that_share_a_cache():
    sharing = {name: tenant(name, shared_cache_group="both") for name in ("acme", "globex")}
    async with simulated(tenants=sharing) as site:
        assert (await audit(site, status=1))["verdict"] == "fail"


async def test_with_no_reuse_to_see_it_is_inconclusive(monkeypatch):
    monkeypatch.setattr("gateway.lab.isolation.verdict.ALPHA", 0)  # chance must not fail the test
    async with simulated(spec(prefix_caching=False)) as site:
        found = await audit(site, status=1)
    assert found["verdict"] == "inconclusive" and "control" in found["reason"]


async def test_the_configuration_can_give_the_address_and_the_keys(tmp_path, monkeypatch):
    monkeypatch.setenv("ACME_KEY", "key-acme")
    (tmp_path / "key").write_text("key-globex\n")
    tenants = {"acme": {"keys": [{"env": "ACME_KEY"}]}, "globex": {"keys": [{"file": "key"}]}}
    async with simulated(spec(), spec()) as site:
        engines = [entry(sim, f"sim{n}") for n, sim in enumerate(site.sims)]
        server = {"port": int(site.url.rpartition(":")[2])}
        config = configure(tmp_path, *engines, tenants=tenants, server=server)
        found = await asyncio.to_thread(answer, "verify-isolation", "--config", config)
    assert found["verdict"] == "pass"
    assert sorted(found["engines"] + found["untested"]) == ["sim0", "sim1"]


async def test_keys_that_could_prove_nothing_are_refused(tmp_path):
    acme = tenant("acme")
    acme["keys"] += tenant("second")["keys"]
    async with simulated(tenants={"acme": acme}) as site:
        for other, reason in (
            ("key-second", "both keys belong"),
            ("wrong", "401"),
            ("a\nb", "two"),
        ):
            words = "verify-isolation", "--url", site.url, "--key", "key-acme", "--key", other
            message = await asyncio.to_thread(refusal, *words)
            assert reason in message and other not in message
    assert "two tenants" in refusal("verify-isolation", "--config", configure(tmp_path, launched()))


def test_a_gateway_that_is_down_proves_nothing():
    url = f"http://127.0.0.1:{free_port()}"
    assert answer("verify-isolation", "--url", url, *KEYS, status=1)["verdict"] == "inconclusive"


@pytest.mark.real
async def test_it_passes_on_the_real_engine(real_engine):
    async with attached([real_engine.entry]) as site:
        found = await audit(site, "--samples", 7, "--prompt-tokens", 250)
    assert (found["verdict"], found["groups"]["same tenant"]["cache_hits"]) == ("pass", 7)
