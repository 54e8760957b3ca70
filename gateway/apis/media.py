"""Images, audio and video in a prompt.

vLLM caches them apart from the prompt and without its salt, and would fetch any URL it is given.
"""

import base64
import hmac
import re
import secrets
from collections.abc import Collection, Iterator
from typing import Any

from gateway.apis.wire import Json
from gateway.errors import invalid

_URL_KEYS = ("image_url", "audio_url", "video_url", "file_url")
_TENSORS = ("image_embeds", "audio_embeds", "prompt_embeds", "image_pil")
_MEDIA_KEYS = frozenset({*_URL_KEYS, "input_audio", "source"})
# Stricter than any URL parser, so that the engine's cannot see another host in it.
_WEB_URL = re.compile(r"https?://([a-z0-9.-]+)(:\d+)?(/|$)", re.IGNORECASE)


def secure(content: Any, salt: str, hosts: Collection[str], takes_uuid: bool) -> int:
    """Tie each media item to the salt, and refuse what the engine must not fetch. Counts them.

    The cache key is an item's `uuid`. On APIs that have none it is a hash of the item's bytes.
    """
    items = 0
    for part in _parts(content):
        part.pop("uuid", None)
        if part.get("type") in _TENSORS or any(key in part for key in _TENSORS):
            raise invalid("Embeddings are not accepted as content: the engine takes no tensors.")
        if _MEDIA_KEYS.isdisjoint(part) or not (places := list(_places(part))):
            continue
        items += 1
        digest = hmac.new(salt.encode(), digestmod="sha256")
        for holder, key in places:
            if key == "data" or holder[key].startswith("data:"):
                digest.update(holder[key].encode())
                if not takes_uuid:
                    holder[key] = _with_trailer(holder[key], digest.digest())
            else:
                _check_host(holder[key], hosts)
                digest.update(secrets.token_bytes(16))  # what a URL serves can change
        if takes_uuid:
            part["uuid"] = digest.hexdigest()
    return items


def without_bytes(content: Any) -> Any:
    """A copy of the content with each media item cut to its end, for sizing and digests."""
    if isinstance(content, list):
        return [without_bytes(each) for each in content]
    if not isinstance(content, dict):
        return content
    return {
        key: value[-64:]
        if isinstance(value, str) and key in (*_URL_KEYS, "url", "data")
        else without_bytes(value)
        for key, value in content.items()
    }


def _parts(content: Any) -> Iterator[Json]:
    if isinstance(content, dict):
        yield content
        for key in ("content", "output"):
            if isinstance(content.get(key), list | dict):
                yield from _parts(content[key])
    elif isinstance(content, list):
        for each in content:
            if isinstance(each, list | dict):
                yield from _parts(each)


def _places(part: Json) -> Iterator[tuple[Json, str]]:
    """Each string in the part that is a URL or base64 data, as its holder and key."""
    for name in _MEDIA_KEYS.intersection(part):
        value = part[name]
        if isinstance(value, str) and name in _URL_KEYS:
            yield part, name
        elif isinstance(value, dict):
            yield from ((value, key) for key in ("url", "data") if isinstance(value.get(key), str))


def _check_host(url: str, hosts: Collection[str]) -> None:
    match = _WEB_URL.match(url)
    if not match or match[1].lower() not in hosts:
        raise invalid(
            "The engine fetches no media URL unless its host is in `server.media_hosts`. "
            "Send the item inline, as a `data:` URL."
        )


def _with_trailer(encoded: str, trailer: bytes) -> str:
    """Add bytes after the end of a base64 image. Decoders ignore them; its hash does not."""
    encoded = encoded.rstrip()
    try:
        last_bytes = base64.b64decode(encoded[-4:], validate=True)
    except ValueError:
        raise invalid("An inline image is not valid base64.") from None
    return encoded[:-4] + base64.b64encode(last_bytes + trailer).decode()
