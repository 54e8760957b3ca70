"""Tenants' files: uploads, the storage cap and retention."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from gateway.config.schema import MIB
from gateway.errors import GatewayError, Outcome
from gateway.store import batches, files
from gateway.store.database import Database
from gateway.store.files import File
from gateway.store.folder import Folder, writing
from gateway.store.schema import new_id, now
from gateway.tenants.tenants import Tenants


class Upload:
    """A file on its way in. Until the database lists it, nobody can see it."""

    def __init__(self, folder: Folder, tenant: str) -> None:
        self.id, self.tenant = new_id("file-"), tenant
        self.size = 0
        self.kept = self.revoked = False
        self._folder = folder
        with writing():
            self._file = folder.open(self.id)

    def write(self, data: bytes) -> None:
        with writing():
            self.size += self._file.write(data)

    def sync(self) -> None:
        with writing():
            self._folder.sync(self._file)

    def close(self) -> None:
        if not self.kept:
            self._folder.remove([self.id])
        with suppress(OSError):  # on a full disk, closing tries the failed write again
            self._file.close()


class Files:
    def __init__(self, database: Database, folder: Folder, tenants: Tenants) -> None:
        self.database, self.folder = database, folder
        self._tenants = tenants
        self._uploads: defaultdict[str, set[Upload]] = defaultdict(set)
        self._stored_bytes: dict[str, int] = {}  # a cache of the database's sums

    @property
    def retention_s(self) -> float:
        return self._tenants.config.batches.retention_s

    async def find(self, tenant: str, file_id: str) -> File:
        if file := await self.database.run(files.find, tenant, file_id, self.retention_s):
            return file
        raise no_such_file()

    async def page(
        self, tenant: str, *, purpose: str | None, after: str | None, limit: int, newest_first: bool
    ) -> list[File]:
        return await self.database.run(
            files.page,
            tenant,
            self.retention_s,
            purpose=purpose,
            after=after,
            limit=limit,
            newest_first=newest_first,
        )

    async def delete(self, tenant: str, file_id: str) -> None:
        await self.find(tenant, file_id)
        await self.database.run(files.delete, self.folder, file_id)
        self.recount(tenant)

    async def delete_expired(self) -> None:
        removed = await self.database.run(files.delete_expired, self.folder, self.retention_s)
        if await self.database.run(batches.delete_expired, self.retention_s) or removed:
            self._stored_bytes.clear()

    # Uploads

    @asynccontextmanager
    async def upload(self, tenant: str) -> AsyncIterator[Upload]:
        """Unless `keep` is called, nothing is left when the block ends."""
        upload = Upload(self.folder, tenant)
        self._uploads[tenant].add(upload)
        try:
            yield upload
        finally:
            self._uploads[tenant].discard(upload)
            await asyncio.to_thread(upload.close)

    async def check(self, upload: Upload, coming_bytes: int = 0) -> None:
        """Raises if the upload may not go on. Uploads under way share the tenant's room."""
        limit_mib = self._tenants.config.batches.max_file_mib
        if upload.size + coming_bytes > limit_mib * MIB:
            message = f"The file is over the limit of {limit_mib} MiB."
            raise GatewayError(Outcome.BODY_TOO_LARGE, message, param="file")
        arriving = sum(each.size for each in self._uploads[upload.tenant])
        await self.require_room(upload.tenant, arriving + coming_bytes)
        if upload.revoked:
            raise purged()

    async def keep(self, upload: Upload, filename: str, lifetime_s: int | None) -> File:
        await asyncio.to_thread(upload.sync)
        await self.check(upload)
        expires_at = now() + lifetime_s if lifetime_s else None
        file = File(
            upload.id, upload.tenant, filename, "batch", upload.id, upload.size, now(), expires_at
        )
        await self.database.run(files.add, file)
        upload.kept = True
        self._uploads[upload.tenant].discard(upload)
        self.recount(upload.tenant)
        return file

    async def revoke_uploads(self, tenant: str) -> int:
        uploads = list(self._uploads[tenant])
        for upload in uploads:
            upload.revoked = True
        await asyncio.to_thread(self.folder.remove, [upload.id for upload in uploads])
        return len(uploads)

    # The storage cap

    async def require_room(self, tenant: str, size: int) -> None:
        if tenant not in self._stored_bytes:
            self._stored_bytes[tenant] = await self.database.run(files.stored_bytes, tenant)
        cap_mib = self._tenants.settings(tenant).max_storage_mib
        if self._stored_bytes[tenant] + size > cap_mib * MIB:
            message = (
                f"This tenant's files would pass its storage cap of {cap_mib} MiB. Delete some."
            )
            raise GatewayError(Outcome.BODY_TOO_LARGE, message)

    def recount(self, tenant: str) -> None:
        """Call this after any change to what the tenant stores."""
        self._stored_bytes.pop(tenant, None)


def no_such_file(param: str = "file_id") -> GatewayError:
    return GatewayError(Outcome.NOT_FOUND, "No file of yours has that id.", param=param)


def purged() -> GatewayError:
    return GatewayError(Outcome.CANCELLED, "The operator has purged this tenant's work and data.")
