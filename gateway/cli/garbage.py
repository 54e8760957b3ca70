"""Runs Python's cycle collector in pieces too short to stall the streams.

Left alone, it waits for objects to outnumber those freed, so under steady load the young ones
pile up. And a full collection takes about 0.1 ms for each request held.
"""

import asyncio
import gc
import sys
from collections.abc import Sized

YOUNG_S = 0.05
FULL_S = 60
FEW_REQUESTS = 100
BLOCKS_PER_REQUEST = 400  # of Python's allocator, generously


async def collect_garbage(requests: Sized) -> None:
    gc.freeze()  # what exists now lives for ever
    gc.set_threshold(2000, 0, 1 << 30)
    kept_blocks = sys.getallocatedblocks()
    while True:
        for _ in range(round(FULL_S / YOUNG_S)):
            await asyncio.sleep(YOUNG_S)
            gc.collect(1)
        # Requests leave no cycles, so only growth calls for more. A busy gateway waits for longer.
        growth = 1.2 if len(requests) < FEW_REQUESTS else 2
        other_blocks = sys.getallocatedblocks() - BLOCKS_PER_REQUEST * len(requests)
        if other_blocks > growth * kept_blocks:
            gc.collect()
            kept_blocks = sys.getallocatedblocks()
