"""Whether a KV cache in host memory would pay, and how large it should be."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from gateway.lab.plan.capacity import GIB
from gateway.lab.plan.split import Unit
from gateway.lab.workload import Arrival

SIZES_GIB = tuple(2**power for power in range(12))
WORTHWHILE_GAIN = 0.05  # of all prompt tokens
ENOUGH = 0.9  # of the gain that the largest size brings


@dataclass(frozen=True)
class HostCacheAdvice:
    reason: str
    pays: bool | None = None  # None if the traffic cannot tell
    host_kv_cache_gib: int | None = None  # for each engine
    reuse_by_gib: list[tuple[int, float]] = field(default_factory=list)  # share of prompt tokens


def advise(
    arrivals: Sequence[Arrival], units: Sequence[Unit], token_bytes: int | None, has_prefixes: bool
) -> HostCacheAdvice:
    if any(unit.shape.spyre for unit in units):
        return HostCacheAdvice("The Spyre plugin has no KV offload to the host.", pays=False)
    if not has_prefixes:
        return HostCacheAdvice(
            "The log does not show which prompts repeat. Set `telemetry.log_prefix_digests`."
        )
    if token_bytes is None:
        return HostCacheAdvice("The model's size is unknown. Give --model-config.")
    curve = _curve(arrivals, units, token_bytes)
    without, best = curve[0][1], curve[-1][1]
    if best - without < WORTHWHILE_GAIN:
        reason = f"It would not pay: reuse would go from {without:.0%} to at most {best:.0%}."
        return HostCacheAdvice(reason, False, None, curve)
    gib, share = next(each for each in curve if each[1] - without >= ENOUGH * (best - without))
    reason = (
        f"It would pay: `host_kv_cache_gib: {gib}` raises reuse from {without:.0%} to {share:.0%} "
        f"of prompt tokens. The most that any size gives is {best:.0%}."
    )
    return HostCacheAdvice(reason, True, gib, curve)


def _curve(
    arrivals: Sequence[Arrival], units: Sequence[Unit], token_bytes: int
) -> list[tuple[int, float]]:
    """Reuse by size, up to the size beyond which nothing is gained."""
    device_tokens = sum(unit.shape.blocks * unit.shape.block_tokens for unit in units)
    without, limit = reuse(arrivals, device_tokens), reuse(arrivals, float("inf"))
    curve = [(0, without)]
    for gib in SIZES_GIB:
        # The host holds copies of the device's blocks, so it adds nothing until it is the larger.
        host_tokens = len(units) * gib * GIB / token_bytes
        curve.append(
            (gib, reuse(arrivals, host_tokens) if host_tokens > device_tokens else without)
        )
        if curve[-1][1] >= limit:
            break
    return curve


def reuse(arrivals: Sequence[Arrival], capacity_tokens: float) -> float:
    """The share of prompt tokens found in a cache that evicts the least recently used."""
    cached: OrderedDict[int, int] = OrderedDict()
    held = found = asked = 0
    for number, arrival in enumerate(arrivals):
        keys, key = [], hash(arrival.tenant)
        for seed, tokens in arrival.pieces:
            key = hash((key, seed))
            keys.append((key, tokens))
            found += min(tokens, cached.get(key, 0))
            asked += tokens
        # A prompt is evicted from its end, so its start is marked last.
        for key, tokens in reversed([*keys, (number, arrival.output_tokens)]):
            held += tokens - cached.pop(key, 0)
            cached[key] = tokens
        while held > capacity_tokens:
            held -= cached.popitem(last=False)[1]
    return found / asked
