"""Offboarding in a running gateway."""

import asyncio
from contextlib import suppress

from gateway.apis.wire import Json
from gateway.batch.batches import Batches
from gateway.batch.files import purged
from gateway.serving.pipeline import Pipeline
from gateway.store import cleanup
from gateway.store.folder import writing
from gateway.store.usage import Meter
from gateway.telemetry.metrics import RequestMetrics

PATIENCE_S = 2


async def purge(tenant: str, batches: Batches, meter: Meter, metrics: RequestMetrics) -> Json:
    """End the tenant's work, and only then delete its data, so that nothing is written late."""
    shared = batches.shared
    files, tenants = shared.files, shared.tenants
    async with batches.halted(tenant):
        uploads = await files.revoke_uploads(tenant)
        requests = await _end_requests(shared.pipeline, tenant)
        await meter.forget(tenant)
        records = shared.log.forget(tenant)
        metrics.forget(tenant)
        tenants.forget_quotas(tenant)
        with writing():
            removed = await files.database.run(cleanup.erase_tenant, files.folder, tenant)
            # After the files have gone, so that a full disk has room for it.
            groups = tenants.rotate_salt(tenant)
        await asyncio.to_thread(files.database.scrub)
    counts = {"requests": requests + uploads, "records": records, **removed}
    shared.log.event("tenant_purged", tenant=tenant, cache_groups=groups, **counts)
    return {"removed": counts, "cache_groups": groups}


async def _end_requests(pipeline: Pipeline, tenant: str) -> int:
    doomed = {request for request in pipeline.active if request.record.tenant == tenant}
    pipeline.cancel(purged(), tenant)
    with suppress(TimeoutError):
        async with asyncio.timeout(PATIENCE_S):
            while doomed & pipeline.active:
                await asyncio.sleep(0.01)
    # These are writing their last bytes to a slow reader. Their records will be nobody's.
    for request in doomed & pipeline.active:
        request.record.tenant = request.record.key_name = request.record.user = None
    return len(doomed)
