"""A toy tokenizer whose ids spell their own bytes, so it needs no vocabulary file.

Up to four ASCII bytes pack into one id, and any other byte is its own id. Ids with a zero low byte
are left over by that scheme, and name the special tokens and the pieces that the model writes.
"""

import re
import struct
from collections.abc import Iterable, Sequence

VOCABULARY_SIZE = 2**31
TURN_START = 256
EOS = 512

_SPECIAL = {TURN_START: b"<|im_start|>", EOS: b"<|im_end|>"}
_SPECIAL_IDS = {piece: token for token, piece in _SPECIAL.items()}
_SPECIAL_PATTERN = re.compile(rb"(<\|im_start\|>|<\|im_end\|>)")
_RUN_PATTERN = re.compile(rb"([\x01-\x7f]+)|([^\x01-\x7f]+)")

_WORDS = (
    " the of and to in is for on with that by at it as from card bank loan rate sum due date paid"
    " file note page list item plan week year form case term cost fee tax net total order"
    " claim audit value stock cont este suma plata anul"
)
# Each inner tuple is written in full once begun. Most cuts in them fall inside a character.
_PHRASES: list[tuple[bytes, ...]] = [
    *((f" {word}".encode(),) for word in _WORDS.split()),
    (b",",),
    (b".",),
    (b" \xc8", b"\x99", b"i"),
    (b" \xc3", b"\xae", b"n"),
    (b" ", b"\xc8", b"\x9b", b"ar", b"\xc4", b"\x83"),
    (b" c", b"\xc3", b"\xa2", b"nd"),
    (b" \xf0\x9f", b"\x99", b"\x82"),
    (b" ", b"\xf0", b"\x9f", b"\x9a", b"\x80"),
]


def _number_phrases() -> tuple[list[tuple[int, ...]], dict[int, bytes]]:
    phrases: list[tuple[int, ...]] = []
    pieces: dict[int, bytes] = {}
    for phrase in _PHRASES:
        ids = tuple(EOS + 256 * (len(pieces) + 1 + i) for i in range(len(phrase)))
        pieces.update(zip(ids, phrase, strict=True))
        phrases.append(ids)
    return phrases, pieces


PHRASES, WRITTEN_PIECES = _number_phrases()
_NAMED = {**_SPECIAL, **WRITTEN_PIECES}


def encode(text: str) -> list[int]:
    tokens: list[int] = []
    for part in _SPECIAL_PATTERN.split(text.encode(errors="replace")):
        if part in _SPECIAL_IDS:
            tokens.append(_SPECIAL_IDS[part])
            continue
        for ascii_run, other_run in _RUN_PATTERN.findall(part):
            count = (len(ascii_run) + 3) // 4
            tokens += struct.unpack(f"<{count}I", ascii_run.ljust(4 * count, b"\0"))
            tokens += other_run
    return tokens


def piece(token: int) -> bytes:
    if token < 256:
        return bytes([token])
    return _NAMED.get(token) or (token & 0x7F7F7F7F).to_bytes(4, "little").replace(b"\0", b"")


def decode(tokens: Iterable[int]) -> str:
    return b"".join(map(piece, tokens)).decode(errors="replace")


class Detokenizer:
    """Turns an answer's tokens into text one at a time, as vLLM does."""

    def __init__(self, prompt: Sequence[int]) -> None:
        self._held = b""
        # vLLM primes its decoder with the prompt. If that ends inside a character the priming
        # is held back like any incomplete text, and comes out as part of the answer.
        if decode(prompt[-4:]).endswith("\ufffd"):
            self._held = b"".join(piece(token) for token in prompt if token not in _SPECIAL)

    def push(self, token: int) -> str:
        if token in _SPECIAL:
            return ""
        self._held += piece(token)
        text = self._held.decode(errors="replace")
        if text.endswith("\ufffd"):
            return ""
        self._held = b""
        return text
