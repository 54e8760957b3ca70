"""Runs the command line beside a gateway in this process."""

import asyncio
import json

from typer.testing import CliRunner

from gateway.cli import app
from tests.harness import base_settings


def write_config(folder, **settings):
    engine = {"name": "e", "model": "m", "url": "http://127.0.0.1:1", "max_batch_size": 1}
    path = folder / "gateway.yaml"
    path.write_text(json.dumps(base_settings([engine], **settings)))
    return path


async def command(*words):
    return await asyncio.to_thread(CliRunner().invoke, app, list(map(str, words)))
