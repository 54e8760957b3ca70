"""Answers whose form the request dictates: tool calls and JSON."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from gateway.simulator.api.errors import ApiError, Json
from gateway.simulator.api.prompts import Message, as_json
from gateway.simulator.engine import Engine

_MAX_DEPTH = 8
_EXAMPLES: Json = {"string": "țară", "integer": 1, "number": 1.5, "boolean": True, "null": None}


class ToolCall(NamedTuple):
    name: str
    arguments: str


def choose_tool(
    functions: Sequence[Json], choice: str | None, name: str | None, messages: Sequence[Message]
) -> ToolCall | None:
    """Call the named function or else the first, but if free to, answer a result in prose."""
    if name is not None:
        functions = [function for function in functions if function.get("name") == name]
        if not functions:
            raise ApiError(
                "The tool specified in `tool_choice` does not match any of the specified `tools`"
            )
    elif choice == "none" or (choice != "required" and messages[-1].role == "tool"):
        return None
    if not functions:
        return None
    schema = functions[0].get("parameters") or {}
    return ToolCall(str(functions[0].get("name")), as_json(example(schema, schema)))


def formatted_text(engine: Engine, format: Json | None, constraint: Json | None = None) -> str:
    """The answer that a response format or `structured_outputs` forces, or "" for free prose."""
    if engine.faults.drop_schema or engine.spec.generation == "1.10":
        return ""
    format, constraint = format or {}, constraint or {}
    if isinstance(choices := constraint.get("choice"), list) and choices:
        return str(choices[0])
    if format.get("type") == "json_schema":
        holder = format.get("json_schema", format)
        schema = holder.get("schema") if isinstance(holder, dict) else None
        return as_json(example(schema, schema))
    if schema := constraint.get("json"):
        return as_json(example(schema, schema))
    wants_json = format.get("type") == "json_object" or constraint.get("json_object")
    return '{"answer":"țară"}' if wants_json else ""


def example(schema: Any, root: Any, depth: int = 0) -> Any:
    """A value with the types, properties and enumerations that a JSON schema asks for."""
    if not isinstance(schema, dict) or depth > _MAX_DEPTH:
        return {}
    if "const" in schema or schema.get("enum"):
        return schema["const"] if "const" in schema else schema["enum"][0]
    if "$ref" in schema:
        return example(_resolve(schema["$ref"], root), root, depth + 1)
    if options := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        return example(options[0], root, depth + 1)
    kind = schema.get("type", "object")
    kind = kind[0] if isinstance(kind, list) else kind
    if kind == "array":
        return [example(schema.get("items"), root, depth + 1)]
    if kind in _EXAMPLES:
        return _EXAMPLES[kind]
    properties = schema.get("properties", {})
    return {name: example(part, root, depth + 1) for name, part in properties.items()}


def _resolve(reference: str, root: Any) -> Any:
    for key in reference.split("/")[1:]:
        root = root.get(key, {})
    return root
