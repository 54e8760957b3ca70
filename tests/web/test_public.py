import asyncio
import ssl

import pytest
import schemathesis
import trustme
from hypothesis import HealthCheck, given, settings

from gateway.lab import processes
from gateway.simulator.server import serve
from tests.harness import attached, entry, free_port, say, simulated, spec, tenant, until, words


async def test_only_a_live_key_of_an_enabled_tenant_gets_in():
    old = tenant("old")
    old["keys"][0]["expires"] = "2020-01-01"
    tenants = {"acme": tenant("acme"), "old": old, "off": tenant("off", disabled=True)}
    async with simulated(tenants=tenants | {"narrow": tenant("narrow", models=[])}) as site:
        names = ("acme", "nobody", "old", "off", "narrow", "admin")
        replies = [await site.chat(name=name) for name in names]
        assert [each.status_code for each in replies] == [200, 401, 401, 403, 404, 401]
        assert all(each.headers["x-request-id"] for each in replies)
        assert replies[1].json()["error"].keys() == {"message", "type", "param", "code"}
        assert (await site.client(site.url, "key-narrow").get("/v1/models")).json()["data"] == []
        keyless = site.client(site.url)
        assert (await keyless.get("/v1/models")).status_code == 401
        assert (
            await keyless.get("/v1/models", headers={"x-api-key": "key-acme"})
        ).status_code == 200


async def test_only_listed_routes_exist():
    async with simulated() as site:
        for path in (
            "/invocations",
            "/metrics",
            "/readyz",
            "/v1/chat/completions/batch",
            "/docs",
            "/v1/completions/",
        ):
            for method in ("GET", "POST"):
                reply = await site.http.request(method, path)
                assert (reply.status_code, "x-request-id" in reply.headers) == (404, True)
        assert (await site.http.get("/v1/messages")).json()["type"] == "error"
        assert (await site.client(site.url).get("/health")).content == b""
        assert not site.sim.requests


async def test_a_user_header_subdivides_the_tenants_cache():
    portal = tenant("acme")
    portal["keys"][0]["user_header"] = "X-User"
    async with simulated(tenants={"acme": portal}) as site:
        prompt = words(200)
        replies = [
            await site.chat(prompt, headers={"x-user": user}) for user in ("ana", "ana", "dan")
        ]
        records = list(map(site.record, replies))
        assert [(r["user"], r["cached_tokens"] > 0) for r in records] == [
            ("ana", False),
            ("ana", True),
            ("dan", False),
        ]


async def test_a_listener_serves_clients_that_cannot_be_changed():
    listeners = [
        {"port": free_port(), "tenant": "globex", "lane": "background", "default_model": "m"},
        {"port": free_port(), "tenant": "acme", "allow_from": ["127.0.0.2/32"]},
    ]
    limits = {"background": {"max_concurrent_requests": 1}}
    tenants = {"acme": tenant("acme"), "globex": tenant("globex", limits=limits)}
    async with simulated(listeners=listeners, tenants=tenants) as site:
        db2, elsewhere = (site.client(url, "key-acme") for url in site.gateway.listener_urls)
        body, labelled = b'\xef\xbb\xbf{"prompt": "hi"}', {"content-type": "text/xml"}
        calls = [db2.post("/v1/completions", content=body, headers=labelled) for _ in range(2)]
        for reply in await asyncio.gather(*calls):  # the second waits for its quota
            record = site.record(reply)
            assert (record["status"], record["tenant"], record["lane"]) == (
                200,
                "globex",
                "background",
            )
        assert (await db2.post("/tokenize", content=body)).json()["tokens"]
        assert (await elsewhere.post("/v1/completions", content=body)).status_code == 403
        from_a_page = await db2.post(
            "/v1/completions", content=body, headers={"origin": "https://a.test"}
        )
        assert from_a_page.status_code == 403


async def test_aliases_and_cors():
    options = {"engine": {"aliases": ["gpt-4o"]}, "server": {"cors_origins": ["https://a.test"]}}
    async with simulated(**options) as site:
        reply = await site.chat(model="gpt-4o", headers={"origin": "https://a.test"})
        assert (reply.json()["model"], site.record(reply)["model"]) == ("gpt-4o", "m")
        assert reply.headers["access-control-allow-origin"] == "https://a.test"
        for origin, status in (("https://a.test", 200), ("https://b.test", 400)):
            asking = {"origin": origin, "access-control-request-method": "POST"}
            assert (
                await site.http.options("/v1/completions", headers=asking)
            ).status_code == status


async def test_tls_on_the_public_port_and_to_an_engine(tmp_path):
    authority, trusting = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trusting)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    certificate = authority.issue_cert("127.0.0.1")
    certificate.private_key_and_cert_chain_pem.write_to_path(tmp_path / "tls.pem")
    tls = {"cert_file": tmp_path / "tls.pem", "key_file": tmp_path / "tls.pem"}
    async with simulated(server={"tls": tls}) as site:
        secure = site.client(site.url, "key-acme", verify=trusting)
        assert (await secure.get("/v1/models")).url.scheme == "https"

    serving = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    certificate.configure_cert(serving)
    async with serve(spec()) as sim:

        async def pipe(reader, writer):
            while data := await reader.read(65536):
                writer.write(data)
            writer.close()

        async def unwrap(reader, writer):
            inner = await asyncio.open_connection("127.0.0.1", sim.port)
            await asyncio.gather(pipe(reader, inner[1]), pipe(inner[0], writer))

        async with await asyncio.start_server(unwrap, "127.0.0.1", ssl=serving) as front:
            behind_tls = entry(sim, url=f"https://127.0.0.1:{front.sockets[0].getsockname()[1]}")
            async with attached([behind_tls], ready=False) as site:
                assert "CERTIFICATE_VERIFY_FAILED" in (await site.event("engine_down"))["detail"]
            async with attached([behind_tls | {"ca_file": tmp_path / "ca.pem"}]) as site:
                assert (await site.chat()).status_code == 200


async def test_streams_are_not_buffered_or_compressed():
    async with simulated() as site:
        body = {
            "model": "m",
            "messages": say("hi"),
            "max_tokens": 500,
            "ignore_eos": True,
            "stream": True,
        }
        async with site.http.stream("POST", "/v1/chat/completions", json=body) as reply:
            assert "no-transform" in reply.headers["cache-control"]
            assert "content-encoding" not in reply.headers
            await anext(reply.aiter_raw())
            assert site.sim.model.gauges.decoding == 1
        await until(lambda: site.sim.model.totals.finished["abort"])


@pytest.fixture(scope="module")
def fuzzed():
    generating, pooling = spec(step_s=0, chunk_s=0), spec(task="embed", step_s=0, chunk_s=0)
    with processes.simulator(generating) as first, processes.simulator(pooling) as second:
        engines = [
            processes.entry_for(generating, first.url),
            processes.entry_for(pooling, second.url, "e", "e"),
        ]
        with processes.gateway({"engines": engines}) as gateway:
            yield gateway


def test_schemathesis_finds_no_server_error(fuzzed):
    schema = schemathesis.openapi.from_url(f"{fuzzed.url}/openapi.json")
    headers, statuses = {"authorization": f"Bearer {fuzzed.keys['acme']}"}, []
    for found in schema.get_all_operations():
        operation = found.ok()
        modes = [
            operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode
        ]

        @settings(max_examples=25, suppress_health_check=list(HealthCheck))
        @given(modes[0] | modes[1] if operation.body else modes[0])
        def call(case):
            if isinstance(case.body, dict) and isinstance(case.body.get("model"), str):
                del case.body["model"]  # so that the call gets past routing
            reply = case.call(headers=headers, timeout=30)
            statuses.append(reply.status_code)
            assert reply.status_code < 500, (case, reply.text)

        call()
    assert statuses.count(200) > 20 and statuses.count(400) > 20
