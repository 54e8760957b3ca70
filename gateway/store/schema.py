"""The tables. A change here needs a migration, and a new `REVISION`.

Times are whole seconds since the epoch. No table holds prompt or answer text.
"""

import secrets
import time

from sqlalchemy import JSON, BigInteger, Column, LargeBinary, MetaData, String, Table

REVISION = "0001"

metadata = MetaData()

files = Table(
    "files",
    metadata,
    Column("id", String, primary_key=True),
    Column("tenant", String, nullable=False, index=True),
    Column("filename", String, nullable=False),
    Column("purpose", String, nullable=False),
    Column("stored_as", String, nullable=False),
    Column("bytes", BigInteger, nullable=False),
    Column("created_at", BigInteger, nullable=False),
    Column("expires_at", BigInteger),
)

batches = Table(
    "batches",
    metadata,
    Column("id", String, primary_key=True),
    Column("tenant", String, nullable=False, index=True),
    Column("key_name", String),
    Column("end_user", String),
    Column("default_model", String),
    Column("endpoint", String, nullable=False),
    Column("input_file_id", String, nullable=False),
    Column("labels", JSON),
    Column("output_expires_after_s", BigInteger),
    Column("status", String, nullable=False),
    Column("model", String),
    Column("errors", JSON),
    Column("output_file_id", String),
    Column("error_file_id", String),
    Column("created_at", BigInteger, nullable=False),
    Column("expires_at", BigInteger, nullable=False),
    Column("in_progress_at", BigInteger),
    Column("finalizing_at", BigInteger),
    Column("cancelling_at", BigInteger),
    Column("ended_at", BigInteger, index=True),
    Column("total", BigInteger, nullable=False),
    Column("completed", BigInteger, nullable=False),
    Column("failed", BigInteger, nullable=False),
    Column("input_tokens", BigInteger, nullable=False),
    Column("cached_tokens", BigInteger, nullable=False),
    Column("output_tokens", BigInteger, nullable=False),
    Column("output_bytes", BigInteger, nullable=False),
    Column("error_bytes", BigInteger, nullable=False),
    Column("done", LargeBinary, nullable=False),
)

usage = Table(
    "usage",
    metadata,
    Column("day", String, primary_key=True),  # YYYY-MM-DD in UTC, so a prefix is a month
    Column("tenant", String, primary_key=True),
    Column("model", String, primary_key=True),
    Column("requests", BigInteger, nullable=False),
    Column("failed", BigInteger, nullable=False),
    Column("prompt_tokens", BigInteger, nullable=False),
    Column("cached_tokens", BigInteger, nullable=False),
    Column("completion_tokens", BigInteger, nullable=False),
)


def new_id(prefix: str) -> str:
    """Ids sort by age, so a list can go on after one that has since been deleted."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(8)}"


def now() -> int:
    return int(time.time())
