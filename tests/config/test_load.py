import re
from pathlib import Path

import pytest

from gateway.config.load import load_config, sections_in
from gateway.config.schema import Config
from gateway.errors import ConfigError
from gateway.reload import Settings

ROOT = Path(__file__).parents[2]
ENGINE = "engines:\n  - {name: a, model: m, url: 'http://127.0.0.1:1', max_batch_size: 4%s}\n"
VALID = ENGINE % ""
LAUNCHED = "engines:\n  - {name: a, model: m, max_model_len: 1024, max_batch_size: 4, %s}\n"


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "g.yaml").write_bytes(text.encode(encoding))
        return Settings.prepare(load_config(tmp_path / "g.yaml")).config

    return load


@pytest.mark.parametrize("path", sorted((ROOT / "config").glob("*.yaml")), ids=lambda p: p.name)
def test_the_examples_are_valid(path):
    assert Settings.prepare(load_config(path)).members


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VALID + "server: {prot: 1}", r"server\.prot: unknown key.*`port`"),
        (VALID + "Tenants: {}", r"Tenants: unknown key.*`tenants`"),
        (ENGINE % ", chunk_token: 64", r"engines\.0\.chunk_token: .*`chunk_tokens`"),
        (
            VALID + "tenants: {a: {limits: {interactive: {tokens_per_min: 1}}}}",
            "`tokens_per_minute`",
        ),
        (VALID + "server: {port: many}", r"server\.port: .*integer"),
        (VALID + "tenant_defaults: {keys: []}", r"tenant_defaults\.keys: unknown"),
        (VALID + "tenants: {a: {keys: [{name: x}]}}", "exactly one of sha256, env, file"),
        (VALID + "tenants: {a: {keys: [{env: UNSET_KEY}]}}", "UNSET_KEY"),
        (VALID + "tenants: {a: {keys: [{env: PATH}]}, b: {keys: [{env: PATH}]}}", "listed twice"),
        (VALID + "tenants: {a: {models: [other]}}", "`other` is not one of m"),
        (VALID + "listeners: [{port: 1, tenant: a}]", r"listeners\.0\.tenant"),
        (VALID + "server: {port: 9090}", "port 9090 is used more than once"),
        (VALID + "state_dir: a\nstate_dir: b", "line 4: found duplicate key"),
        (VALID + "server: [", "line"),
        (ENGINE % ", chunk_tokens: 100", "multiple of 64"),
        (ENGINE % ", launch: {model_path: x}", "either `launch`"),
        (LAUNCHED % "world_size: 2, launch: {model_path: x, cards: ['0001:00:00.0']}", "lists 1"),
        (LAUNCHED % "world_size: 16, launch: {model_path: x}", "8 cards"),
        ("", "key: value"),
        ("server: {}", "at least one"),
    ],
)
def test_a_fault_is_named(load, text, message):
    with pytest.raises(ConfigError, match=message):
        load(text)


def test_a_key_pasted_in_the_wrong_place_is_not_echoed(load):
    for keys in ("[{sha256: sk-secret}]", "[sk-secret]", "[{env: A, env: sk-secret}]"):
        with pytest.raises(ConfigError) as refusal:
            load(VALID + f"tenants: {{a: {{keys: {keys}}}}}")
        assert "sk-secret" not in str(refusal.value)


def test_a_file_as_people_save_it_reads_the_same(load):
    tidy = ENGINE % ", platform: stock" + f"tenants:\n  a:\n    keys: [{{sha256: {'ab' * 32}}}]\n"
    messy = tidy.replace("stock", "Stock").replace("abab", "ABAB") + "\n\nlisteners:\nserver:\n"
    assert load(messy.replace("\n", "\r\n"), "utf-8-sig") == load(tidy) == load(tidy, "utf-16")


def test_the_environment_overrides_one_key_and_paths_start_at_the_file(load, monkeypatch, tmp_path):
    monkeypatch.setenv("GATEWAY_SERVER__PORT", "1234")
    monkeypatch.setenv("GATEWAY_PORT", "tcp://a-kubernetes-service:8080")
    config = load(VALID + "server: {port: 1, admin_port: 2}")
    assert (config.server.port, config.server.admin_port) == (1234, 2)
    assert config.state_dir == tmp_path / "state"
    assert config.server.host == config.server.admin_host == "127.0.0.1"


def test_tenant_defaults_fill_in_what_a_tenant_leaves_out(load):
    config = load(
        VALID + "tenant_defaults: {share: 3, limits: {interactive: {requests_per_minute: 5}}}\n"
        "tenants: {a: {limits: {interactive: {tokens_per_minute: 7}}}, b: }"
    )
    limits = config.tenants["a"].limits.interactive
    assert (limits.requests_per_minute, limits.tokens_per_minute) == (5, 7)
    assert config.tenants["b"].share == 3


def test_the_manual_lists_every_key_and_no_other():
    def keys(section):
        for name, field in section.model_fields.items():
            yield name
            for inner in sections_in(field.annotation):
                yield from keys(inner)

    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/configuration.md").read_text(), re.M)
    listed = {
        step for row in rows for name in re.findall("`(.*?)`", row) for step in name.split(".")
    }
    assert listed - {"LANE"} == set(keys(Config))
