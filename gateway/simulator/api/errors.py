"""Errors in vLLM's shapes and with its wording, since clients match on both."""

from typing import Any

from pydantic import ValidationError

Json = dict[str, Any]


class ApiError(Exception):
    def __init__(
        self,
        message: str,
        param: str | None = None,
        status: int = 400,
        kind: str = "BadRequestError",
    ) -> None:
        super().__init__(message)
        self.status = status
        self.kind = kind
        self.param = param

    def body(self) -> Json:
        fields = {"message": str(self), "type": self.kind, "param": self.param}
        return {"error": {**fields, "code": self.status}}


def bad_value(message: str, param: str, value: object = None) -> ApiError:
    detail = f"parameter={param}" if value is None else f"parameter={param}, value={value}"
    return ApiError(f"{message} ({detail})", param)


def engine_dead() -> ApiError:
    message = "EngineCore encountered an issue. See stack trace (above) for the root cause."
    return ApiError(message, status=500, kind="InternalServerError")


def schema_error(problems: list[Any], param: str | None = None) -> ApiError:
    heading = f"{len(problems)} validation error{'s' if len(problems) > 1 else ''}:"
    message = "\n  ".join([heading, *map(str, problems)])
    return ApiError(message, param, kind="Bad Request")


def from_validation(error: ValidationError) -> ApiError:
    """Each problem quotes its input. For a missing field that is the whole body, salt and all."""
    problems: list[Json] = [
        {**problem, "loc": ("body", *problem["loc"])} for problem in error.errors(include_url=False)
    ]
    return schema_error(problems, ".".join(map(str, problems[0]["loc"])))


def context_overflow(context: int, prompt_tokens: int, output_tokens: int) -> ApiError:
    message = (
        f"This model's maximum context length is {context} tokens. However, you requested "
        f"{output_tokens} output tokens and your prompt contains {prompt_tokens} input tokens, "
        f"for a total of {prompt_tokens + output_tokens} tokens. Please reduce the length of the "
        "input prompt or the number of requested output tokens."
    )
    return bad_value(message, "input_tokens", prompt_tokens)
