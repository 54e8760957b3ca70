"""Which request fields let an answer be continued from its token ids."""

from gateway.apis.wire import Json

# Sampling fields that depend only on the tokens so far, so they hold across a cut.
CARRIED = frozenset(
    {
        "cache_salt",
        "ignore_eos",
        "logit_bias",
        "min_p",
        "repetition_penalty",
        "stop_token_ids",
        "temperature",
        "top_k",
        "top_p",
    }
)
# Fields that only shape the prompt, that the engine ignores, or that a continuation sets itself.
_SPENT = frozenset(
    {
        "add_generation_prompt",
        "add_special_tokens",
        "chat_template_kwargs",
        "continue_final_message",
        "documents",
        "max_completion_tokens",
        "max_tokens",
        "messages",
        "metadata",
        "min_tokens",
        "model",
        "n",
        "parallel_tool_calls",
        "prompt",
        "prompt_cache_key",
        "safety_identifier",
        "store",
        "stream",
        "stream_options",
        "user",
    }
)
# Many clients spell these defaults out. Any other field or value rules a continuation out.
_DEFAULTS = {
    "echo": False,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "response_format": {"type": "text"},
    "stop": [],
    "tools": [],
}


def holds_across_a_cut(body: Json) -> bool:
    return all(
        body[name] is None or (name in _DEFAULTS and body[name] == _DEFAULTS[name])
        for name in body.keys() - CARRIED - _SPENT - {"logprobs"}
    )
