from tests.harness import simulated


async def test_probes_are_open_and_the_rest_needs_an_admin_key():
    async with simulated() as site:
        anyone, a_tenant = (site.client(site.gateway.admin_url, key) for key in (None, "key-acme"))
        for path in ("/healthz", "/readyz", "/metrics", "/engines/sim0/healthz"):
            assert (await anyone.get(path)).status_code == 200
        assert (await anyone.get("/engines/other/healthz")).status_code == 404
        keyed = ["GET /status", "GET /engines", "POST /engines/sim0/drain"]
        keyed += ["POST /engines/sim0/resume", "POST /tenants/acme/rotate-salt"]
        for method, path in map(str.split, keyed):
            clients = (anyone, a_tenant, site.admin)
            assert [(await each.request(method, path)).status_code for each in clients] == [
                401,
                401,
                200,
            ]
