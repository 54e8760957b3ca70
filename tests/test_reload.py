import asyncio
import json

import pytest

from gateway.simulator.server import serve
from tests.harness import attached, base_settings, entry, spec, tenant, until


@pytest.fixture(autouse=True)
def quick(monkeypatch, quick_polls):
    monkeypatch.setattr("gateway.reload.POLL_S", 0.02)


def swap(folder, version, files):
    """Replace files as Kubernetes does: through a link to a folder, all at once."""
    (folder / version).mkdir()
    for name, text in files.items():
        (folder / version / name).write_text(text)
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")
    (folder / "..new").symlink_to(version)
    (folder / "..new").replace(folder / "..data")


async def test_tenants_keys_quotas_and_engines_change_under_a_running_answer(tmp_path):
    async with serve(spec()) as old, serve(spec()) as new:
        swap(tmp_path, "v1", {"g.yaml": json.dumps(base_settings([entry(old, "old")]))})
        async with attached([entry(old, "old")], path=tmp_path / "g.yaml") as site:
            running = asyncio.create_task(site.chat(name="globex", max_tokens=600, ignore_eos=True))
            await until(lambda: old.model.gauges.decoding)
            limits = {"interactive": {"requests_per_minute": 1}}
            tenants = {"acme": tenant("acme", limits=limits), "new": {"keys": [{"file": "key"}]}}
            changed = json.dumps(
                base_settings([entry(new, "new")], tenants=tenants, server={"host": "::1"})
            )
            swap(tmp_path, "v2", {"g.yaml": changed, "key": "key-new\r\n"})
            assert (await site.event("reloaded"))["needs_restart"] == ["server.host"]

            replies = [await site.chat(name=name) for name in ("new", "globex", "acme", "acme")]
            assert [each.status_code for each in replies] == [200, 401, 200, 429]
            assert site.record(replies[0])["engine"] == "new"
            assert site.record(await running)["failovers"] == 0

            config = site.gateway.tenants.config
            (tmp_path / "v2/key").write_text("key-newer")
            await until(lambda: site.gateway.tenants.config is not config)
            assert [(await site.chat(name=n)).status_code for n in ("new", "newer")] == [401, 200]


async def test_an_engine_that_cannot_isolate_is_not_handed_from_one_tenant_to_the_next(tmp_path):
    async with serve(spec(plugin="1.10")) as sim:
        path, alone = tmp_path / "g.yaml", {"acme": tenant("acme")}
        path.write_text(json.dumps(base_settings([entry(sim)], tenants=alone)))
        async with attached([entry(sim)], path=path, tenants=alone) as site:
            assert (await site.chat()).status_code == 200
            path.write_text(json.dumps(base_settings([entry(sim)], tenants={"b": tenant("b")})))
            await site.event("reloaded")
            assert (await site.chat(name="b")).status_code == 503


async def test_a_bad_file_keeps_the_old_settings_and_says_why(tmp_path):
    async with serve(spec()) as sim:
        path = tmp_path / "g.yaml"
        path.write_text(json.dumps(base_settings([entry(sim)])))
        async with attached([entry(sim)], path=path) as site:
            path.write_text(json.dumps(base_settings([entry(sim)], tenant={})))
            assert "`tenants`" in (await site.event("reload_failed"))["detail"]
            assert (await site.chat()).status_code == 200

            path.write_text(json.dumps(base_settings([entry(sim, max_batch_size=2)])))
            await until(lambda: site.engine.link and site.ledger.shape.seats == 2)
            assert (await site.chat()).status_code == 200
