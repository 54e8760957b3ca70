"""Files, batches and usage."""

from alembic import op
from sqlalchemy import JSON, BigInteger, Column, LargeBinary, String

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "files",
        Column("id", String, primary_key=True),
        Column("tenant", String, nullable=False, index=True),
        Column("filename", String, nullable=False),
        Column("purpose", String, nullable=False),
        Column("stored_as", String, nullable=False),
        Column("bytes", BigInteger, nullable=False),
        Column("created_at", BigInteger, nullable=False),
        Column("expires_at", BigInteger),
    )
    op.create_table(
        "batches",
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
    op.create_table(
        "usage",
        Column("day", String, primary_key=True),
        Column("tenant", String, primary_key=True),
        Column("model", String, primary_key=True),
        Column("requests", BigInteger, nullable=False),
        Column("failed", BigInteger, nullable=False),
        Column("prompt_tokens", BigInteger, nullable=False),
        Column("cached_tokens", BigInteger, nullable=False),
        Column("completion_tokens", BigInteger, nullable=False),
    )
