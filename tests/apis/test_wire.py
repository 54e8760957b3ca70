from itertools import pairwise

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.apis import wire
from gateway.apis.routes import ROUTES
from gateway.config.schema import Server
from gateway.errors import GatewayError
from tests.apis.test_fields import BODIES, PASSED

KEYS = st.sampled_from(
    [*PASSED.split(), "type", "role", "content", "image_url", "source", "data", "url"]
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**40), 2**40) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@given(st.lists(st.text()), st.sampled_from([b"\n", b"\r\n"]), st.lists(st.integers(0, 400)))
def test_events_are_the_same_however_the_bytes_are_split(texts, newline, cuts):
    payloads = [orjson.dumps(text) for text in texts]
    stream = b"".join(b": ping" + newline + b"data: " + each + newline * 2 for each in payloads)
    ends = [0, *sorted(cuts), len(stream) + 400]
    reader = wire.EventReader()
    assert [e for a, b in pairwise(ends) for e in reader.feed(stream[a:b])] == payloads


@settings(max_examples=300)
@given(st.binary(max_size=60))
def test_any_bytes_are_a_reply_or_a_known_failure(noise):
    for data in wire.EventReader().feed(b"data: " + noise + b"\n"):
        try:
            assert isinstance(wire.parse_reply(data), dict)
        except (wire.BrokenReplyError, wire.EngineRefusalError) as failure:
            assert str(failure)


@settings(max_examples=1500)
@given(st.sampled_from(sorted(ROUTES)), st.data())
def test_any_body_is_accepted_or_refused_with_a_400(path, data):
    read = st.sampled_from([*ROUTES[path].content_fields, "n", "stream", "tools", "tool_choice"])
    changes = data.draw(st.dictionaries(read | KEYS, JSON, max_size=3))
    try:
        call = ROUTES[path](path, wire.parse_body(orjson.dumps(BODIES[path] | changes)))
        call.seal("salt", "id", Server())
    except GatewayError as refusal:
        assert refusal.outcome.status == 400
    else:
        call.count_request()
        assert call.text() and call.answer().upstream().path == path


def test_limits_on_depth_and_on_the_number_of_values():
    def nested(depth):
        return b'{"a":' * depth + b"1" + b"}" * depth

    def read(body):
        return ROUTES["/tokenize"]("/tokenize", wire.parse_body(body))

    assert read(nested(wire.MAX_DEPTH))
    for body in (
        nested(wire.MAX_DEPTH + 2),
        nested(100_000),
        b'{"a":[' + b"0," * 3_000_000 + b"0]}",
    ):
        with pytest.raises(GatewayError, match=r"deep|depth|values"):
            read(body)
