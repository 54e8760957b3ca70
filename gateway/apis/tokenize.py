"""vLLM's `/tokenize` and `/detokenize`. They use no KV cache, so they skip admission."""

from gateway.apis.call import Call


class TokenizeCall(Call):
    task = None
    content_fields = ("tools", "messages", "prompt")


class DetokenizeCall(Call):
    task = None
    content_fields = ("tokens",)
