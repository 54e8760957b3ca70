"""Whether a set of requests fits an engine, by the rules of that engine's own scheduler."""

from collections.abc import Sequence
from itertools import pairwise

from gateway.scheduling.job import Reservation
from gateway.scheduling.peak import peak_tokens
from gateway.scheduling.prefixes import common_pieces
from gateway.scheduling.shape import Rules, Shape


def blocks_needed(shape: Shape, batch: Sequence[Reservation]) -> int:
    """Spyre reserves every answer's limit. A stock engine needs only the batch's peak."""
    if shape.spyre:
        return sum([each.blocks for each in batch]) - shared_blocks(shape, batch)
    most = sum([each.blocks for each in batch])
    longest = max([each.prompt_tokens for each in batch], default=0)
    needed = min(most, shape.blocks_for(peak_tokens(batch))) - shared_blocks(shape, batch)
    return max(needed, shape.blocks_for(longest))


def shared_blocks(shape: Shape, batch: Sequence[Reservation]) -> int:
    """Blocks that the batch's common prefixes save. Sorting puts each beside its best match."""
    if not shape.prefix_caching:
        return 0
    # Spyre's reservations are exact, so only digests of token ids will do there.
    jobs = [
        each.job
        for each in batch
        if each.job.digests and not each.is_slice and (each.job.sliceable or not shape.spyre)
    ]
    jobs.sort(key=lambda job: job.digests)
    return sum(
        int(common_pieces(a.digests, b.digests) * b.digest_tokens) // shape.block_tokens
        for a, b in pairwise(jobs)
    )


def within_volume(shape: Shape, batch: Sequence[Reservation]) -> bool:
    """Spyre's limit on batch size x longest sequence. The last of the batch is the newcomer."""
    if not shape.spyre or len(batch) < 2:
        return True
    if shape.rules is not Rules.PAUSING:
        return _within_worst_case(shape, batch)
    seats = longest = 0
    for each in batch:
        if not each.is_slice:  # a slice never decodes
            seats += each.seats
            longest = max(longest, each.prompt_tokens + each.expected_tokens)
    return seats * shape.padded(longest) <= shape.volume


def _within_worst_case(shape: Shape, batch: Sequence[Reservation]) -> bool:
    """Older plugins cannot pause. They line every sequence up with the longest, and assume that
    each runs to its limit, with a block of slack."""
    longest = max(each.length for each in batch)
    last_block = longest - longest % shape.block_tokens
    ends = []
    for each in batch:
        start, left = (
            last_block + each.length % shape.block_tokens,
            each.max_tokens - each.generated,
        )
        if shape.rules is Rules.ALIGNED and start + left > shape.context:
            return False
        ends += [max(start, longest) + left] * each.seats
    newcomer_end = ends[-1]
    return all(
        alive * (shape.padded(min(end, newcomer_end)) + shape.block_tokens) <= shape.volume
        for alive, end in enumerate(sorted(ends, reverse=True), start=1)
    )
