"""What a client may say to an engine. A field that is not named here passes through."""

from collections.abc import Collection
from typing import Any

import orjson
from pydantic import TypeAdapter, ValidationError

from gateway.apis.wire import Json
from gateway.errors import invalid

MAX_GRAMMAR_BYTES = 256 << 10

_REACHES_INTERNALS = "it reaches engine internals that other tenants share"
REFUSED = {
    "kv_transfer_params": _REACHES_INTERNALS,
    "ec_transfer_params": _REACHES_INTERNALS,
    "vllm_xargs": _REACHES_INTERNALS,
    "mm_processor_kwargs": _REACHES_INTERNALS,
    "media_io_kwargs": _REACHES_INTERNALS,
    "prompt_embeds": "the engine takes no tensors from clients",
    "chat_template": "the engine runs no templates from clients",
    "use_beam_search": "its use of the engine cannot be counted",
    "prompt_logprobs": "it bypasses the prefix cache, and Spyre does not support it",
}
# The gateway reads or sets these itself, or they would upset its view of the engine.
DROPPED = frozenset(
    {
        "cache_salt",
        "priority",
        "request_id",
        "session_id",
        "service_tier",
        "stream_interval",
        "best_of",
        "logits_processors",
    }
)
# Switches that common chat templates read. `server.template_kwargs` adds to them.
TEMPLATE_KWARGS = frozenset(
    {"controls", "date_string", "documents", "enable_thinking", "reasoning_effort", "thinking"}
)
GRAMMARS = (
    "structured_outputs",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
    "structural_tag",
)

_INTEGER, _FLAG = TypeAdapter(int), TypeAdapter(bool)


def apply_policy(body: Json) -> None:
    for name in body.keys() & REFUSED.keys():
        value = body.pop(name)
        if value is not None and value is not False and value != {}:
            raise invalid(f"`{name}` is not allowed here: {REFUSED[name]}.", name)
    for name in body.keys() & DROPPED:
        del body[name]


def check_template_kwargs(body: Json, also_allowed: Collection[str]) -> None:
    for name in mapping(body, "chat_template_kwargs"):
        if name == "chat_template" or (name not in TEMPLATE_KWARGS and name not in also_allowed):
            raise invalid(
                f"`chat_template_kwargs.{name[:100]}` is not allowed here. "
                "The operator can list it in `server.template_kwargs`.",
                "chat_template_kwargs",
            )


def has_grammar(body: Json, output_format: Any) -> bool:
    """Whether the answer must follow a schema. Its size is capped, as compiling it costs CPU."""
    grammars = [body[name] for name in GRAMMARS if body.get(name)]
    if isinstance(output_format, dict) and output_format.get("type") != "text":
        grammars.append(output_format)
    choice = body.get("tool_choice")
    if (choice.get("type") if isinstance(choice, dict) else choice) not in (None, "auto", "none"):
        grammars.append(body.get("tools"))
    if grammars and len(orjson.dumps(grammars)) > MAX_GRAMMAR_BYTES:
        raise invalid(f"The output schema or grammar is over {MAX_GRAMMAR_BYTES >> 10} KiB.")
    return bool(grammars)


def count(body: Json, name: str) -> int | None:
    """Read a positive integer as the engine would, which takes "4" and 4.0 too."""
    if body.get(name) is None:
        return None
    value: int = _coerce(body, name, _INTEGER, "an integer")
    if not 1 <= value < 1 << 31:
        raise invalid(f"`{name}` must be at least 1 and below 2^31.", name)
    return value


def flag(body: Json, name: str) -> bool:
    return body.get(name) is not None and bool(_coerce(body, name, _FLAG, "true or false"))


def string(body: Json, name: str) -> str | None:
    value = body.get(name)
    if value is not None and not isinstance(value, str):
        raise invalid(f"`{name}` must be a string.", name)
    return value


def mapping(body: Json, name: str) -> Json:
    value = body.get(name) or {}
    if not isinstance(value, dict):
        raise invalid(f"`{name}` must be an object.", name)
    return value


def objects(body: Json, name: str, required: bool = False) -> list[Json]:
    values = body.get(name) or []
    if not isinstance(values, list) or not all(isinstance(each, dict) for each in values):
        raise invalid(f"`{name}` must be a list of objects.", name)
    if required and not values:
        raise invalid(f"`{name}` is required, and must not be empty.", name)
    return values


def inputs(body: Json, name: str) -> list[Any]:
    """A field that takes one input or several. A flat list of token ids is one."""
    value = body.get(name)
    if value is None or value == []:
        raise invalid(f"`{name}` is required, and must not be empty.", name)
    return value if isinstance(value, list) and not isinstance(value[0], int) else [value]


def _coerce(body: Json, name: str, adapter: TypeAdapter[Any], wanted: str) -> Any:
    try:
        body[name] = adapter.validate_python(body[name])
    except ValidationError:
        raise invalid(f"`{name}` must be {wanted}.", name) from None
    return body[name]
