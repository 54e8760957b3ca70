"""Alembic runs this. The caller owns the transaction, so an upgrade happens whole or not at all."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], transactional_ddl=True)
context.run_migrations()
