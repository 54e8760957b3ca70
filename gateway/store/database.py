"""The SQLite database in `state_dir`. Whatever is particular to SQLite is in this file."""

import asyncio
import sqlite3
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from sqlalchemy import (
    URL,
    Column,
    Connection,
    MetaData,
    String,
    Table,
    create_engine,
    event,
    inspect,
)
from sqlalchemy.exc import DatabaseError, OperationalError

from gateway.errors import ConfigError, GatewayError, Outcome
from gateway.store import schema

P = ParamSpec("P")
T = TypeVar("T")

FILENAME = "gateway.db"
MIGRATIONS = Path(__file__).with_name("migrations")
_VERSION = Table("alembic_version", MetaData(), Column("version_num", String(32), primary_key=True))


class Database:
    """Runs queries one at a time, in the order they were asked for, off the event loop."""

    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir / FILENAME
        url = URL.create("sqlite", database=str(self.path))
        self._engine = create_engine(url, hide_parameters=True)
        event.listen(self._engine, "connect", _configure)
        event.listen(self._engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
        self._thread = ThreadPoolExecutor(1, "store")

    async def run(
        self, query: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._thread, lambda: self.call(query, *args, **kwargs))

    def call(
        self, query: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run `query` in a transaction, on this thread."""
        try:
            with self._engine.begin() as connection:
                return query(connection, *args, **kwargs)
        except OperationalError as error:
            raise storage_error(str(error.orig)) from error

    def is_current(self) -> bool:
        with self._explaining(), self._engine.begin() as connection:
            return _revision(connection) == schema.REVISION

    def upgrade(self) -> None:
        """Create the tables, or bring them up to date. Only the owner of `state_dir` may."""
        with self._explaining():
            if not self.path.exists():
                self.path.touch(mode=0o600)  # SQLite gives its log the same mode
            with self._engine.begin() as connection:
                revision = _revision(connection)
                if revision is None:
                    _create(connection)
                elif revision != schema.REVISION:
                    migrate(connection)

    def scrub(self) -> None:
        """Empty the write-ahead log, which holds old copies of deleted rows."""
        with closing(self._engine.raw_connection()) as connection:
            connection.cursor().execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        self._thread.shutdown()
        self._engine.dispose()

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (DatabaseError, OSError) as error:
            cause = error.strerror if isinstance(error, OSError) else error.orig
            raise ConfigError(f"cannot open the database {self.path}: {cause}") from error


@contextmanager
def open_database(state_dir: Path) -> Iterator[Database]:
    with closing(Database(state_dir)) as database:
        database.upgrade()
        yield database


def storage_error(cause: str | None) -> GatewayError:
    return GatewayError(Outcome.DISK_FULL, f"The gateway cannot use its disk: {cause}.", final=True)


def migrate(connection: Connection) -> None:
    # Alembic is slow to import and large, and is needed once per upgrade.
    from alembic.command import upgrade
    from alembic.config import Config
    from alembic.util import CommandError

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    try:
        upgrade(config, "head")
    except CommandError:
        raise ConfigError(
            f"the database {connection.engine.url.database} was written by a later release. "
            "Run that release, or restore a backup from before the upgrade."
        ) from None


def _create(connection: Connection) -> None:
    schema.metadata.create_all(connection)
    _VERSION.create(connection)
    connection.execute(_VERSION.insert().values(version_num=schema.REVISION))


def _revision(connection: Connection) -> str | None:
    return (
        connection.scalar(_VERSION.select())
        if inspect(connection).has_table(_VERSION.name)
        else None
    )


def _configure(connection: sqlite3.Connection, _: object) -> None:
    connection.isolation_level = None  # the driver's own BEGIN leaves out changes of schema
    connection.execute("PRAGMA journal_mode = WAL")  # `usage` and backups read beside the writer
    connection.execute("PRAGMA synchronous = FULL")
    connection.execute("PRAGMA secure_delete = ON")
