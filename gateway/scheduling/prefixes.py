"""Which prompt prefixes an engine probably has cached. Only salted digests are kept."""

from bisect import bisect_left
from collections import OrderedDict
from hashlib import blake2b

DIGEST_BYTES = 8
# One Spyre block of 4-byte token ids, or about as much text.
PIECE_BYTES = 256


def digest_prefixes(salt: str, prompt: bytes) -> bytes:
    """One digest for each prefix of whole pieces. Engines never reuse the last token."""
    hasher = blake2b(key=salt.encode(), digest_size=DIGEST_BYTES)
    digests = []
    for end in range(PIECE_BYTES, len(prompt), PIECE_BYTES):
        hasher.update(prompt[end - PIECE_BYTES : end])
        digests.append(hasher.digest())
    return b"".join(digests)


def common_pieces(first: bytes, second: bytes) -> int:
    if first[:DIGEST_BYTES] != second[:DIGEST_BYTES]:
        return 0
    ends = range(DIGEST_BYTES, min(len(first), len(second)) + 1, DIGEST_BYTES)
    return bisect_left(ends, True, key=lambda end: first[:end] != second[:end])


class PrefixIndex:
    """Follows the engine's LRU: a prefix is gone once a cacheful has been written after it."""

    def __init__(self, capacity_tokens: int) -> None:
        self._capacity_tokens = capacity_tokens
        self._written_tokens = 0.0
        self._used_at: OrderedDict[bytes, float] = OrderedDict()

    def __len__(self) -> int:
        return len(self._used_at)

    def cached_pieces(self, digests: bytes) -> int:
        known = self._used_at
        if digests[:DIGEST_BYTES] not in known:
            return 0
        starts = range(0, len(digests), DIGEST_BYTES)
        return bisect_left(
            starts, True, key=lambda at: digests[at : at + DIGEST_BYTES] not in known
        )

    def touch(self, digests: bytes, piece_tokens: float) -> None:
        """The engine evicts a prompt from its end, so the start is marked last."""
        known = self._used_at
        for start in range(len(digests) - DIGEST_BYTES, -1, -DIGEST_BYTES):
            digest = digests[start : start + DIGEST_BYTES]
            if known.pop(digest, None) is None:
                self._written_tokens += piece_tokens
            known[digest] = self._written_tokens
        self.write(0)

    def write(self, tokens: float) -> None:
        """Count tokens that have no digest, such as an answer's, and evict what they push out."""
        self._written_tokens += tokens
        oldest_kept = self._written_tokens - self._capacity_tokens
        known = self._used_at
        while known and next(iter(known.values())) <= oldest_kept:
            known.popitem(last=False)
