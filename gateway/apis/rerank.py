"""Reranking, in Jina's and Cohere's form, and vLLM's pairwise scores."""

from typing import Any

from gateway.apis import fields
from gateway.apis.answer import Answer, SplitAnswer
from gateway.apis.call import Call
from gateway.apis.wire import Json
from gateway.errors import invalid

MAX_DOCUMENTS = 10_000  # Cohere's limit
_PAIRS = (
    ("text_1", "text_2"),
    ("queries", "documents"),
    ("queries", "items"),
    ("data_1", "data_2"),
)


def _documents(body: Json, name: str) -> list[Any]:
    documents = fields.inputs(body, name)
    if len(documents) > MAX_DOCUMENTS:
        raise invalid(f"`{name}` may hold at most {MAX_DOCUMENTS} items.", name)
    return documents


class RerankCall(Call):
    task = "rerank"
    content_fields = ("query", "documents")

    def read(self) -> None:
        fields.inputs(self.body, "query")
        self._documents = _documents(self.body, "documents")
        self.prompts = len(self._documents)
        self.top_n = fields.count(self.body, "top_n") if self.body.get("top_n") else None

    def answer(self) -> Answer:
        return RerankAnswer(self, {"documents": self._documents})


class RerankAnswer(SplitAnswer):
    """The best `top_n` of all are among the best `top_n` of each part."""

    results_field = "results"
    call: RerankCall

    def keep(self, result: Json) -> Json:
        return result

    def take(self, reply: Json) -> None:
        super().take(reply)
        if self.complete:
            self.results.sort(key=lambda result: result["relevance_score"], reverse=True)
            self.reply["results"] = self.results[: self.call.top_n]


class ScoreCall(Call):
    task = "rerank"
    content_fields = tuple(dict.fromkeys(name for pair in _PAIRS for name in pair))

    def read(self) -> None:
        given = [pair for pair in _PAIRS if all(name in self.body for name in pair)]
        if len(given) != 1:
            raise invalid("Give one pair of fields, such as `text_1` and `text_2`.")
        lists = {name: _documents(self.body, name) for name in given[0]}
        queries, self.prompts = map(len, lists.values())
        if queries not in (1, self.prompts):
            raise invalid("Give one query, or one for each document.", given[0][0])
        self._lists = {name: each for name, each in lists.items() if len(each) > 1}

    def answer(self) -> Answer:
        return SplitAnswer(self, self._lists)
