import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.batch import validation
from gateway.batch.source import Source
from gateway.batch.validation import Validation
from tests.batch.clients import CHAT, jsonl, row, rows

BOM = b"\xef\xbb\xbf"


def validate(data):
    found = Validation(CHAT, {"m", "other"}, max_line_bytes=2000)
    found.read(io.BytesIO(data))
    return found


@pytest.mark.parametrize(
    ("line", "code"),
    [
        (b"{oops", "invalid_json_line"),
        (b"[1]", "invalid_json_line"),
        (b'{"custom_id": "\xff"}', "invalid_json_line"),
        (b'{"custom_id": "\\ud800"}', "invalid_json_line"),
        (b"[" * 1500, "invalid_json_line"),
        (row("b", deep=json.loads("[" * 300 + "]" * 300)), "invalid_body"),
        (row("b") | {"body": None}, "missing_required_parameter"),
        (row("b") | {"body": "text"}, "invalid_body"),
        (row("b") | {"custom_id": 7}, "invalid_custom_id"),
        (row("b") | {"method": "GET"}, "invalid_method"),
        (row("b", url="/v1/embeddings"), "url_mismatch"),
        (row("a"), "duplicate_custom_id"),
        (row("b", model=["m"]), "invalid_body"),
        (row("b", model="other"), "model_mismatch"),
        (row("b", model="secret"), "model_not_found"),
        (row("b", "secret " * 400), "line_too_long"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_by_its_number_and_never_quoted(line, code):
    line = line if isinstance(line, bytes) else jsonl([line])
    errors = validate(jsonl([row("a")]) + b"\r\n" + line).errors
    assert [(each["line"], each["code"]) for each in errors] == [(3, code)]
    assert "secret" not in errors[0]["message"]


@pytest.mark.parametrize("data", [b"", BOM, b"\n \r\n"])
def test_an_empty_file(data):
    assert [each["code"] for each in validate(data).errors] == ["empty_file"]


def test_rows_lines_and_errors_are_bounded(monkeypatch):
    assert len(validate(b"x\n" * 1000).errors) == validation.MAX_ERRORS
    monkeypatch.setattr(validation, "MAX_ROWS", 3)
    monkeypatch.setattr(validation, "MAX_LINES", 30)
    assert validate(jsonl(rows(3))).errors == []
    for data, line in ((jsonl(rows(9)), 4), (b"\n" * 99, 31)):
        assert [(e["line"], e["code"]) for e in validate(data).errors] == [(line, "too_many_tasks")]


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("model"), inner),
    max_leaves=4,
)
CHANGED = st.dictionaries(st.sampled_from(list(row("a"))), VALUES).map(
    lambda c: jsonl([row("a") | c])
)
SPLICED = st.tuples(st.integers(0, 150), st.binary(max_size=4)).map(
    lambda cut: jsonl([row("b")])[: cut[0]] + cut[1] + jsonl([row("b")])[cut[0] :]
)


@given(st.lists(CHANGED | SPLICED | st.binary(max_size=20), max_size=4).map(b"".join))
def test_any_bytes_give_rows_or_errors_on_real_lines(data):
    found = validate(data)
    assert found.rows or found.errors
    json.dumps(found.errors).encode()
    for error in found.errors:
        assert error["code"] == "empty_file" or 1 <= error["line"] <= data.count(b"\n") + 1


@given(
    custom_ids=st.lists(st.text(min_size=1, max_size=8), min_size=1, max_size=12, unique=True),
    starts=st.sampled_from([b"", BOM, b"\n", b" "]),
    ends=st.sampled_from([b"\n", b"\r\n", b"\r\n\r\n", b"\t\n \n"]),
    done=st.integers(0, 4095),
    at_once=st.integers(1, 5),
)
async def test_a_valid_file_gives_back_just_its_pending_rows(
    tmp_path_factory, custom_ids, starts, ends, done, at_once
):
    data = ends.join(starts + jsonl([row(each, "a\u2028b")])[:-1] for each in custom_ids)
    found = validate(data)
    assert (found.rows, found.errors) == (len(custom_ids), [])
    source = Source(tmp_path_factory.getbasetemp() / "fuzzed.jsonl", CHAT)
    source.path.write_bytes(data)
    chunks = source.pending(done.to_bytes(2, "little"), at_once)
    pending = source.custom_ids([span async for spans in chunks for span in spans])
    assert pending == [each for n, each in enumerate(custom_ids) if not done >> n & 1]
