"""Going on with an answer that was stopped, by a yield or by an engine's death."""

from array import array

from gateway.apis.call import Upstream
from gateway.engines.client import EngineClient
from gateway.scheduling.shape import Shape

# A character has at most four bytes, so this many tokens show whether the last one is whole.
TAIL_TOKENS = 8


async def trim_to_character(output_ids: "array[int]", client: EngineClient) -> int:
    """Drop the last tokens if they leave a character unfinished. Returns how many.

    Given such a prompt, vLLM's detokenizer emits all of it as answer text. It has also held
    those tokens' text back, so the client has seen nothing of them.
    """
    before = len(output_ids)
    while output_ids:
        tail = Upstream("/detokenize", {"tokens": output_ids[-TAIL_TOKENS:].tolist()})
        if not (await client.ask(tail))["prompt"].endswith("\N{REPLACEMENT CHARACTER}"):
            break
        output_ids.pop()
    return before - len(output_ids)


def next_leg(shape: Shape, length: int, tokens_left: int) -> int | None:
    """`max_tokens` for a call that goes on from `length` tokens, or None if none can.

    Spyre pads a prompt to whole blocks and takes the padding from the answer. Where that would
    cut the answer short, this leg stops at the last block's start, from where a prompt needs no
    padding. Few answers get that far.
    """
    if shape.allowance(length, tokens_left) == tokens_left:
        return tokens_left
    to_last_block = shape.context - shape.block_tokens - length
    return to_last_block if shape.spyre and to_last_block > TAIL_TOKENS else None
