"""The gateway's request log, as traffic that can be replayed."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, groupby
from pathlib import Path
from typing import Annotated, Any
from zlib import crc32

import orjson
from pydantic import AwareDatetime, BaseModel, Field, ValidationError

from gateway.config.fields import Count, Lane
from gateway.config.load import explain
from gateway.errors import ConfigError
from gateway.lab.files import numbered_lines
from gateway.lab.workload import Arrival
from gateway.scheduling.prefixes import DIGEST_BYTES, common_pieces

Pieces = tuple[tuple[int, int], ...]
Duration = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Tokens = Annotated[int, Field(ge=0, le=1 << 24)]

_GENERATING = ("/completions", "/responses", "/messages")
# These asked for an answer, whether or not they got one.
_DEMAND = {"completed", "client_gone", "queue_timeout", "queue_full", "no_engine", "engine_error"}


class LoggedPace(BaseModel):
    chunk_s: Annotated[Duration, Field(gt=0)]
    step_s: Duration
    step_token_s: Duration


class Logged(BaseModel):
    """The fields of a record that planning needs."""

    time: AwareDatetime
    tenant: str
    lane: Lane
    outcome: str
    engine: str | None = None
    engine_pace: LoggedPace | None = None
    ttft_s: Duration | None = None
    total_s: Duration = 0
    prompt_tokens: Tokens | None = None
    cached_tokens: Tokens | None = None
    completion_tokens: Tokens = 0
    max_tokens: Count | None = None
    sequences: Annotated[int, Field(ge=1, le=4096)] = 1
    prefix_digests: Annotated[str, Field(pattern=r"^([0-9a-f]{16})*$")] | None = None
    digest_tokens: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None


@dataclass
class RequestLog:
    records: list[Logged] = field(default_factory=list)  # in order of arrival
    skipped: Counter[str] = field(default_factory=Counter)  # lines, by reason

    @property
    def has_digests(self) -> bool:
        return any(record.prefix_digests for record in self.records)


def read_log(path: Path, models: Collection[str]) -> RequestLog:
    """The requests for text from these models. Events and other output may lie between them."""
    log = RequestLog()
    for number, line in numbered_lines(path, errors="replace"):
        entry = _parse(line)
        if reason := _why_skipped(line, entry, models):
            log.skipped[reason] += 1
            continue
        try:
            log.records.append(Logged.model_validate(entry))
        except ValidationError as error:
            raise ConfigError(f"{path}, line {number}: {explain(error, Logged)}") from None
    if not any(_is_sized(record) for record in log.records):
        others = "".join(f"; {lines} {reason}" for reason, lines in log.skipped.items())
        raise ConfigError(
            f"{path} has no completed request for `{'` or `'.join(models)}`{others}. "
            "It should hold the gateway's standard output: UTF-8, one JSON record to a line"
        )
    log.records.sort(key=lambda record: record.time)
    return log


def _parse(line: str) -> dict[str, Any]:
    """Container runtimes and the journal put their own words before each line."""
    try:
        return dict(orjson.loads(line[line.index("{") :]))
    except ValueError:
        return {}


def _why_skipped(line: str, entry: dict[str, Any], models: Collection[str]) -> str | None:
    if not entry and '"request_id"' in line:
        return "damaged records"
    if "event" in entry or "request_id" not in entry:
        return "lines that are not records"
    if str(entry.get("outcome")) not in _DEMAND or not entry.get("lane"):
        return "requests refused before the queue"
    if entry.get("model") not in models or not str(entry.get("route")).endswith(_GENERATING):
        return "requests for other models or routes"
    return None


def _is_sized(record: Logged) -> bool:
    return record.outcome == "completed" and bool(record.prompt_tokens)


def to_arrivals(records: Sequence[Logged]) -> list[Arrival]:
    """A request that did not finish has no size on record, so it takes a like one's."""
    shared, seeds = _shared_pieces(records), count(1 << 64)
    first = next(filter(_is_sized, records))
    latest: dict[tuple[str, Lane], Logged] = {}
    arrivals = []
    for record in records:
        if _is_sized(record):
            latest[record.tenant, record.lane] = record
        like = latest.get((record.tenant, record.lane), first)
        prompt_tokens = record.prompt_tokens or like.prompt_tokens or 1
        output_tokens = max(1, like.completion_tokens // like.sequences)
        # Without digests, all that is known is how much of it some earlier prompt shared.
        guessed = ((crc32(record.tenant.encode()), record.cached_tokens or 0),)
        pieces = (*shared.get(record.prefix_digests, guessed), (next(seeds), prompt_tokens))
        arrival = Arrival(
            at_s=(record.time - records[0].time).total_seconds(),
            tenant=record.tenant,
            lane=record.lane,
            pieces=tuple(_cut(pieces, prompt_tokens)),
            output_tokens=min(output_tokens, record.max_tokens or output_tokens),
            max_tokens=record.max_tokens,
            hang_up_s=record.total_s if record.outcome == "client_gone" else None,
        )
        arrivals += [arrival] * record.sequences
    return arrivals


def _cut(pieces: Pieces, tokens_left: int) -> Iterator[tuple[int, int]]:
    for seed, tokens in pieces:
        if taken := min(tokens, tokens_left):
            yield seed, taken
            tokens_left -= taken


def _shared_pieces(records: Sequence[Logged]) -> dict[str | None, Pieces]:
    """Cut each prompt wherever another parts from it, by walking the sorted digests as a trie."""
    piece_tokens = {
        bytes.fromhex(record.prefix_digests): record.digest_tokens or 64
        for record in records
        if record.prefix_digests
    }
    found: dict[str | None, Pieces] = {}
    branches: list[tuple[list[bytes], int, Pieces]] = []
    if piece_tokens:
        branches.append((sorted(piece_tokens), 0, ()))
    while branches:
        prompts, start, pieces = branches.pop()
        end = common_pieces(prompts[0], prompts[-1]) * DIGEST_BYTES
        if end > start:
            seed = int.from_bytes(prompts[0][start : start + DIGEST_BYTES])
            pieces += ((seed, int((end - start) / DIGEST_BYTES * piece_tokens[prompts[0]])),)
        for following, branch in groupby(prompts, lambda each: each[end : end + DIGEST_BYTES]):  # noqa: B023
            if following:
                branches.append((list(branch), end, pieces))
            else:
                found[next(branch).hex()] = pieces
    return found
