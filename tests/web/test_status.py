"""The status page, in Chromium."""

import asyncio
import shutil

import pytest
from playwright.async_api import Error, async_playwright, expect

from tests.conftest import require
from tests.harness import ADMIN_KEY, BACKGROUND, attached, free_port, simulated, spec, until, words

MARKUP = "<img src=x onerror=\"document.title='run'\"><b>ana</b>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]

expect.set_options(timeout=30_000)


@pytest.fixture
async def page():
    chromium = require(shutil.which("chromium"), "Chromium")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=QUIET)
        yield await browser.new_page()
        await browser.close()


async def sign_in(page, site, key=ADMIN_KEY):
    await page.goto(site.gateway.admin_url)
    await page.get_by_label("Admin key").fill(key)
    await page.get_by_role("button", name="Show status").click()


async def test_markup_in_user_stays_text_and_nothing_loads_from_outside(page):
    urls, complaints = [], []
    page.on("request", lambda request: urls.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)
    async with simulated() as site:
        await site.chat(user=MARKUP)
        await sign_in(page, site)
        await expect(page.locator("#requests .user")).to_have_text(MARKUP)
        assert await page.locator("img, b").count() == 0
        assert await page.title() == "Spyre gateway"
        assert not complaints
        assert all(url.startswith(site.gateway.admin_url) and ADMIN_KEY not in url for url in urls)
        # The policy would stop a later mistake too.
        with pytest.raises(Error, match="TrustedHTML"):
            await page.evaluate("markup => { document.body.innerHTML = markup }", MARKUP)


async def test_it_follows_seats_lanes_and_requests_as_they_change(page):
    async with simulated(spec(max_batch_size=1)) as site:
        await sign_in(page, site)
        await expect(page.locator(".engine")).to_contain_text("0 of 1")
        site.sim.faults.hang = True
        chats = asyncio.gather(site.chat(), site.chat())
        await expect(page.locator(".engine")).to_contain_text("1 of 1")
        await expect(page.locator(".engine")).to_contain_text("1 reserved of 16")
        waiting = page.locator("#lanes tr", has_text="interactive").locator("td").nth(2)
        await expect(waiting).to_have_text("1")
        site.sim.faults.hang = False
        await chats
        await expect(waiting).to_have_text("0")
        await expect(page.locator("#requests tr").first).to_contain_text("waited for")


async def test_a_bar_accounts_for_all_of_a_yielded_requests_time(page):
    async with simulated(spec(max_batch_size=1, step_s=0.01)) as site:
        long = {"max_tokens": 300, "ignore_eos": True, "headers": BACKGROUND}
        document = asyncio.create_task(site.chat(words(20), **long))
        await until(lambda: any(each.generated > 10 for each in site.ledger.running))
        await site.chat()
        assert site.record(await document)["preemptions"]["yield"] == 1
        await sign_in(page, site)
        row = page.locator("#requests tr", has_text="1 yield")
        await expect(row).to_be_visible()
        shares = await row.locator(".bar").evaluate(
            "bar => [...bar.children].map(part => [part.className, parseFloat(part.style.width)])"
        )
    assert [name for name, _ in shares] == ["queue", "prefill", "stalled", "decode"]
    assert sum(share for _, share in shares) == pytest.approx(100, abs=0.01)


async def test_only_an_admin_key_shows_anything(page):
    async with simulated() as site:
        await site.chat(user="ana")
        await sign_in(page, site, "key-acme")
        await expect(page.get_by_role("status")).to_have_text("That key was refused.")
        assert "acme" not in await page.content()
        await sign_in(page, site)
        await expect(page.locator("#requests")).to_contain_text("acme")
        await page.reload()
        await page.get_by_role("button", name="Forget key").click()
        await expect(page.get_by_label("Admin key")).to_be_visible()
        assert "acme" not in await page.content()
        assert await page.evaluate("sessionStorage.length") == 0
        assert (await site.http.get("/status.js")).status_code == 404  # on the public port


async def test_it_says_when_an_engine_or_the_gateway_is_down(page):
    url = f"http://127.0.0.1:{free_port()}"
    engine = {"name": "gone", "model": "m", "url": url, "max_batch_size": 4}
    async with attached([engine], ready=False) as site:
        await sign_in(page, site)
        await expect(page.locator(".engine .state")).to_have_text("down")
        await expect(page.locator(".engine")).to_contain_text(site.engine.problem)
    await expect(page.get_by_role("status")).to_contain_text("not answering")
