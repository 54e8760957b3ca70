"""The KV block pool and its prefix cache. Blocks are interchangeable, so only hashes have names."""

from collections import OrderedDict
from itertools import takewhile

from gateway.simulator.model.request import Request
from gateway.simulator.model.spec import EngineSpec


class BlockPool:
    def __init__(self, spec: EngineSpec) -> None:
        self.size = spec.block_size
        self.capacity = spec.total_blocks - 1
        self.used = 0
        self._caching = spec.prefix_caching
        self._holders: dict[int, int] = {}
        # Cached blocks that nobody holds, least recently used first. They count as free.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._host: OrderedDict[int, None] = OrderedDict()
        self._host_capacity = spec.host_blocks

    @property
    def free(self) -> int:
        return self.capacity - self.used

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.size)

    def find_prefix(self, request: Request) -> list[int]:
        """Hashes of the request's leading blocks that are cached on the device."""
        holders, idle = self._holders, self._idle
        return list(takewhile(lambda key: key in holders or key in idle, self._reusable(request)))

    def count_live(self, prefix: list[int]) -> int:
        """How many of these blocks other requests hold, so that sharing them costs nothing."""
        return sum(map(self._holders.__contains__, prefix))

    def count_on_host(self, request: Request, start: int) -> int:
        """How many blocks from `start` onwards the host cache can supply."""
        if not self._host:
            return 0
        return sum(1 for _ in takewhile(self._host.__contains__, self._reusable(request)[start:]))

    def share(self, request: Request, prefix: list[int]) -> None:
        """Start a request from cached blocks."""
        for key in prefix:
            if key in self._holders:
                self._holders[key] += 1
            else:
                del self._idle[key]
                self._holders[key] = 1
                self.used += 1
        self._offload(prefix)
        request.shared = list(prefix)
        request.blocks = request.offered = len(prefix)
        request.computed = len(prefix) * self.size

    def shortfall(self, request: Request, tokens: int) -> int:
        """Blocks the request must gain to compute this many more tokens."""
        return -(-(request.computed + tokens) // self.size) - request.blocks

    def advance(self, request: Request, tokens: int) -> int:
        """Allocate for this many more tokens and cache full blocks. Returns the blocks gained."""
        request.computed = computed = request.computed + tokens
        gained = -(-computed // self.size) - request.blocks
        if gained:
            request.blocks += gained
            self.used += gained
            for _ in range(len(self._idle) - self.free):
                self._idle.popitem(last=False)
        if self._caching and computed // self.size > request.offered:
            self._cache(request, computed // self.size)
        return gained

    def decode(self, batch: list[Request], steps: int) -> int:
        """Advance every request by `steps` tokens. Returns the blocks gained."""
        used = self.used
        if steps == 1:
            for request in batch:
                self.advance(request, 1)
            return self.used - used
        # What gets evicted depends on the order in which blocks fill and open, so keep that order.
        starts = [request.computed for request in batch]
        edges = [
            (step, index)
            for index, start in enumerate(starts)
            for offset in (0, 1)
            for step in range((offset - start - 1) % self.size + 1, steps, self.size)
        ]
        for step, index in sorted(edges):
            self.advance(batch[index], starts[index] + step - batch[index].computed)
        for request, start in zip(batch, starts, strict=True):
            self.advance(request, start + steps - request.computed)
        return self.used - used

    def release(self, request: Request) -> None:
        # The tail goes idle first, so that it is evicted before the prefix that leads to it.
        for key in reversed(request.shared):
            others = self._holders.pop(key) - 1
            if others:
                self._holders[key] = others
                self.used += 1
            else:
                self._idle[key] = None
        self.used -= request.blocks
        request.shared = []
        request.blocks = request.offered = request.computed = 0

    def _cache(self, request: Request, full_blocks: int) -> None:
        keys = self._hashes(request)[request.offered : full_blocks]
        request.offered = full_blocks
        for key in keys:
            # A second copy of a live block stays private. An idle copy gives way to this one.
            if key not in self._holders:
                self._idle.pop(key, None)
                self._holders[key] = 1
                request.shared.append(key)
        self._offload(keys)

    def _offload(self, keys: list[int]) -> None:
        if not self._host_capacity:
            return
        for key in reversed(keys):
            self._host[key] = None
            self._host.move_to_end(key)
        for _ in range(len(self._host) - self._host_capacity):
            self._host.popitem(last=False)

    def _reusable(self, request: Request) -> list[int]:
        if not self._caching:
            return []
        # The last token is always computed, because its logits are needed.
        return self._hashes(request)[: (len(request.tokens) - 1) // self.size]

    def _hashes(self, request: Request) -> list[int]:
        """One hash per full block, each chained to the one before and the first to the salt."""
        hashes = request.hashes
        if len(hashes) < len(request.tokens) // self.size:
            data = request.tokens[len(hashes) * self.size :].tobytes()
            width = self.size * request.tokens.itemsize
            key = hashes[-1] if hashes else hash(request.salt)
            for end in range(width, len(data) + 1, width):
                key = hash((key, data[end - width : end]))
                hashes.append(key)
        return hashes
