"""The command line, run in this process."""

import json

from typer.testing import CliRunner

from gateway.cli import app

GRANITE = "/models/granite-3.3-8b-instruct"


def invoke(*words):
    return CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False)


def answer(*words, status=0):
    result = invoke(*words, "--json")
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


def refusal(*words):
    result = invoke(*words)
    assert result.exit_code == 2, result.output
    return result.stderr


def write(path, content):
    """JSON is also YAML."""
    path.write_text(json.dumps(content))
    return path


def write_lines(path, entries):
    path.write_text("".join(json.dumps(each) + "\n" for each in entries))
    return path


def launched(cards=1, context=3072, seats=16, model_path=GRANITE, **settings):
    shape = {"world_size": cards, "max_model_len": context, "max_batch_size": seats}
    launch = {"model_path": str(model_path)} | settings.pop("launch", {})
    return {"name": "main", "model": "m", "launch": launch, **shape, **settings}


def configure(folder, *engines, **settings):
    return write(folder / "gateway.yaml", {"engines": engines, **settings})
