import stat

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.errors import ConfigError
from gateway.tenants.salt import Salts

PART = st.text("a:1user", min_size=1, max_size=6)


@given(st.lists(st.tuples(PART, st.none() | PART, st.none() | PART), unique=True, min_size=2))
def test_no_two_combinations_share_a_salt(tmp_path_factory, callers):
    salts = Salts(tmp_path_factory.getbasetemp())
    assert len({salts.derive(*each) for each in callers}) == len(callers)


def test_a_part_cannot_pose_as_its_neighbour(tmp_path):
    salts = Salts(tmp_path)
    forms = [
        ("g", "u", None),
        ("g", None, "u"),
        ("guser:1:u", None, None),
        ("g", "uclient:1:c", None),
        ("g", "u", "c"),
    ]
    assert len({salts.derive(*each) for each in forms}) == len(forms)


def test_salts_survive_a_restart_until_rotated(tmp_path):
    before = [Salts(tmp_path).derive(group) for group in "ab"]
    Salts(tmp_path).rotate(["a"])
    after = [Salts(tmp_path).derive(group) for group in "ab"]
    assert before[0] != after[0] and before[1] == after[1]
    assert stat.S_IMODE((tmp_path / "salt.json").stat().st_mode) == 0o600


def test_the_first_file_format_gives_the_same_salts_for_ever(tmp_path):
    stored = f'{{"version": 1, "secret": "{"0" * 64}", "rotations": {{"tenant:a": "ff"}}}}'
    (tmp_path / "salt.json").write_text(stored)
    assert (
        Salts(tmp_path).derive("tenant:a", "ana", "x")
        == "c2630efc5bb465954c4c0e88d4626c41d126ed6d614a069da89b8bec23a36dcb"
    )


def test_a_damaged_file_is_not_replaced(tmp_path):
    (tmp_path / "salt.json").write_text("{")
    with pytest.raises(ConfigError, match="damaged"):
        Salts(tmp_path)
