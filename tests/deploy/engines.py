"""Holds an engine's container to what the gateway would have launched itself."""

import json
from pathlib import Path

from gateway.config.load import parse_config, read_yaml
from gateway.engines.launch import plan_launches
from gateway.reload import Settings

# A container is reached over the network, and its image chooses the plugin.
_OWN_FLAGS = {"--host": "0.0.0.0", "--port": "8000"}
_OWN_VARIABLES = ("VLLM_PLUGINS",)
_TOOL_FLAGS = ("--enable-auto-tool-choice", "--tool-call-parser")


def load_as_deployed(path, secrets, folder, monkeypatch, engines=None):
    """Load a shipped file as the gateway does, with `secrets` mounted under `folder`."""
    text = json.dumps([read_yaml(path), json.loads(engines) if engines else None])
    for secret in secrets:
        stand_in = folder / Path(secret).name
        stand_in.write_text(f"key of {stand_in.name}")
        text = text.replace(secret, str(stand_in))
    settings, listed = json.loads(text)
    if listed:
        monkeypatch.setenv("GATEWAY_ENGINES", json.dumps(listed))
    config = Settings.prepare(parse_config(settings, folder)).config
    monkeypatch.delenv("GATEWAY_ENGINES", raising=False)
    return config


def flags(words):
    """Each flag with its value, whether written `--a=b` or `--a b`."""
    found = {}
    for word in words:
        if word.startswith("--"):
            name, _, found[name] = word.partition("=")
        else:
            found[name] = word
    return found


def assert_matches_a_launch(entry, arguments, variables):
    """`entry` is the gateway's view of the engine, and the rest is the container's."""
    given = {name: value for name, value in flags(arguments).items() if name not in _TOOL_FLAGS}
    launched = entry.model_dump(exclude={"url", "api_key", "discover"}) | {
        "max_model_len": entry.max_model_len or given["--max-model-len"],
        "world_size": variables["AIU_WORLD_SIZE"],
        "launch": {"model_path": given["--model"], "command": ["entrypoint"]},
    }
    plan = plan_launches(parse_config({"engines": [launched]}, Path()))[entry.name]
    assert given == flags(plan.command()[1:]) | _OWN_FLAGS
    wanted = plan.environment(api_key=variables["VLLM_API_KEY"])
    wanted = {name: value for name, value in wanted.items() if name not in _OWN_VARIABLES}
    assert {name: variables.get(name) for name in wanted} == wanted
