"""OpenAI's `/v1/embeddings`."""

from gateway.apis import fields
from gateway.apis.answer import Answer, SplitAnswer
from gateway.apis.call import Call
from gateway.errors import invalid

MAX_INPUTS = 2048  # OpenAI's limit


class EmbeddingsCall(Call):
    task = "embed"
    content_fields = ("input", "messages")

    def read(self) -> None:
        body = self.body
        if body.get("encoding_format") not in (None, "float", "base64"):
            raise invalid("`encoding_format` must be `float` or `base64`.", "encoding_format")
        self._field = "messages" if body.get("messages") and "input" not in body else "input"
        inputs = fields.inputs(body, self._field)
        # vLLM also embeds a conversation, which is a list of messages.
        self._inputs = [inputs] if isinstance(inputs[0], dict) else inputs
        self.prompts = len(self._inputs)
        self.has_token_inputs = any(
            isinstance(each, list) and each and isinstance(each[0], int) for each in self._inputs
        )
        if self.prompts > MAX_INPUTS:
            raise invalid(f"`input` may hold at most {MAX_INPUTS} items.", "input")

    def answer(self) -> Answer:
        return SplitAnswer(self, {self._field: self._inputs})
