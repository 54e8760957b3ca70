"""Primes prompts as one tenant, and then sends them again as each of the two."""

import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import httpx

from gateway.lab.progress import Notify
from gateway.lab.workload import random_text

ATTEMPTS = 4
MAX_RETRY_AFTER_S = 60
# Prompts under way at once. Few enough that the smallest engine evicts none of them.
INTERLEAVED = 2


class Role(StrEnum):
    COLD = "cold"
    SAME = "same tenant"
    OTHER = "other tenant"


class RefusedError(Exception):
    def __init__(self, status: int | None, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Sample:
    ttft_s: float  # less its wait in the gateway's queue
    cached_tokens: int | None
    prompt_tokens: int
    engine: str | None
    tenant: str | None


Trial = dict[Role, Sample]


class Caller:
    """One of the two tenants."""

    def __init__(self, http: httpx.Client, key: str) -> None:
        self._http, self._headers = http, {"authorization": f"Bearer {key}"}

    def contexts(self) -> dict[str, int | None]:
        """The models that it may use, and their context lengths."""
        listed = _json(self._call("GET", "/v1/models")[0], "data")["data"]
        return {each["id"]: each.get("max_model_len") for each in listed}

    def measure(self, model: str, prompt: str) -> Sample:
        """A plain completion has no chat template, whose opening every prompt would share."""
        body = {"model": model, "prompt": prompt, "max_tokens": 1, "temperature": 0}
        reply, taken_s = self._call("POST", "/v1/completions", body)
        usage, record = _json(reply, "usage")["usage"], self._record(reply)
        return Sample(
            ttft_s=taken_s - int(reply.headers.get("x-gateway-queue-ms", 0)) / 1000,
            cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens"),
            prompt_tokens=usage["prompt_tokens"],
            engine=record.get("engine"),
            tenant=record.get("tenant"),
        )

    def _record(self, reply: httpx.Response) -> dict[str, Any]:
        try:
            path = f"/gateway/requests/{reply.headers['x-request-id']}"
            return _json(self._call("GET", path)[0], "tenant")
        except (KeyError, RefusedError):
            return {}  # a bare engine, or another gateway behind the same address

    def _call(self, method: str, path: str, body: object = None) -> tuple[httpx.Response, float]:
        for attempts_left in reversed(range(ATTEMPTS)):
            began = time.monotonic()
            try:
                reply = self._http.request(method, path, json=body, headers=self._headers)
            except httpx.TransportError as error:
                raise RefusedError(None, f"{self._http.base_url} did not answer: {error}") from None
            if reply.is_success:
                return reply, time.monotonic() - began
            if reply.status_code != 429 or not attempts_left:
                break
            wait = reply.headers.get("retry-after", "")
            time.sleep(min(MAX_RETRY_AFTER_S, int(wait) if wait.isdecimal() else 1))
        raise RefusedError(reply.status_code, f"{path} gave {reply.status_code}: {_why(reply)}")


def run_trials(
    callers: Sequence[Caller], model: str, prompt_tokens: int, count: int, notify: Notify
) -> list[Trial]:
    """The tenants take turns to prime, so that both directions are tested, and so that a key
    which is simply slower does not look like a cache."""
    trials: list[Trial] = [{} for _ in range(count)]
    for start in range(0, count, INTERLEAVED):
        numbers = range(start, min(count, start + INTERLEAVED))
        prompts = {number: random_text(prompt_tokens) for number in numbers}
        for number, role in shuffled_calls(numbers):
            notify("Measuring", sum(map(len, trials)), len(Role) * count)
            caller = callers[(number + (role is Role.OTHER)) % 2]
            trials[number][role] = caller.measure(model, prompts[number])
        _require_two_tenants(trials[start])
    return trials


def shuffled_calls(numbers: Sequence[int]) -> list[tuple[int, Role]]:
    """Any order in which each prompt's cold call comes first."""
    roles = {n: [*random.sample([Role.SAME, Role.OTHER], 2), Role.COLD] for n in numbers}
    turns = random.sample([*numbers] * len(Role), len(numbers) * len(Role))
    return [(number, roles[number].pop()) for number in turns]


def _require_two_tenants(trial: Trial) -> None:
    if (tenant := trial[Role.COLD].tenant) and tenant == trial[Role.OTHER].tenant:
        raise RefusedError(401, f"both keys belong to the tenant `{tenant}`")


def _json(reply: httpx.Response, wanted: str) -> dict[str, Any]:
    try:
        found = reply.json()
    except ValueError:
        found = None
    if not isinstance(found, dict) or not found.get(wanted):
        raise RefusedError(None, f"the reply from {reply.url.path} has no `{wanted}`")
    return found


def _why(reply: httpx.Response) -> str:
    try:
        return str(reply.json()["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return reply.reason_phrase
