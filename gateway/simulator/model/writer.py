"""The stand-in for a language model: the next token is a function of all the tokens before it."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile
from zlib import crc32

from gateway.simulator.tokenizer import EOS, PHRASES, WRITTEN_PIECES

SHORTEST_ANSWER = 32
_END_ODDS = 32

_OPENERS = [phrase[0] for phrase in PHRASES]
_FOLLOWER = {token: after for phrase in PHRASES for token, after in pairwise(phrase)}
_PACKED = {token: array("I", [token]).tobytes() for token in WRITTEN_PIECES}


@dataclass(frozen=True)
class Sampling:
    """How to choose tokens. By default an answer runs to its limit."""

    seed: int = 0
    ignore_eos: bool = True
    min_tokens: int = 0
    script: Sequence[int] = ()
    """Write exactly these tokens and then end, as a grammar would force."""


class Writer:
    """Extends a context in place."""

    __slots__ = ("_answer_start", "_digest", "_prompt_tokens", "_sampling", "_seed", "_tokens")

    def __init__(self, tokens: "array[int]", sampling: Sampling) -> None:
        self._tokens = tokens
        self._sampling = sampling
        self._seed = sampling.seed & 0xFFFFFFFF
        self._prompt_tokens = len(tokens)
        # A CRC comes out the same however its input is cut, so a continuation matches the original.
        self._digest = crc32(tokens)
        written = sum(1 for _ in takewhile(WRITTEN_PIECES.__contains__, reversed(tokens)))
        self._answer_start = len(tokens) - written

    @property
    def may_end(self) -> bool:
        return bool(self._sampling.script) or not self._sampling.ignore_eos

    def write(self) -> int:
        """Append one token, which may be EOS, and return it."""
        if script := self._sampling.script:
            position = len(self._tokens) - self._prompt_tokens
            self._tokens.append(script[position] if position < len(script) else EOS)
        elif not self._sampling.ignore_eos and self._ends_here():
            self._tokens.append(EOS)
        else:
            self.write_prose(1)
        return self._tokens[-1]

    def write_prose(self, count: int) -> None:
        digest, seed, token = self._digest, self._seed, self._tokens[-1]
        append, follower, openers = self._tokens.append, _FOLLOWER.get, len(_OPENERS)
        for _ in range(count):
            token = follower(token) or _OPENERS[(digest ^ seed) % openers]
            digest = crc32(_PACKED[token], digest)
            append(token)
        self._digest = digest

    def _ends_here(self) -> bool:
        length = len(self._tokens)
        return (
            (self._digest ^ self._seed) >> 16 & (_END_ODDS - 1) == 0
            and length - self._answer_start >= SHORTEST_ANSWER
            and length - self._prompt_tokens >= self._sampling.min_tokens
            and self._tokens[-1] not in _FOLLOWER
        )
