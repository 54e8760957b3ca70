"""The installer's result, as the real Quadlet generator turns it into systemd units."""

import os
import re
import shlex
from collections import defaultdict
from pathlib import Path

import pytest

from tests.deploy.engines import assert_matches_a_launch, load_as_deployed
from tests.deploy.programs import DEPLOY, find, read_yaml, run

SETUPS = {"extraction": ["extraction"], "retrieval": ["embedding", "reranker", "retrieval"]}


class Host:
    """A user's home, with Podman's storage inside it."""

    def __init__(self, home, setup):
        self.home, self.setup, self.config = home, setup, home / ".config/spyre-gateway"
        storage = f'[storage]\ndriver="vfs"\ngraphroot="{home}/graph"\nrunroot="{home}/run"\n'
        (home / "storage.conf").write_text(storage)
        (home / "containers.conf").write_text(f'[engine]\ntmp_dir="{home}/tmp"\nlock_type="file"\n')
        self.podman = find("podman")
        self.env = os.environ | {
            "HOME": str(home),
            "XDG_CONFIG_HOME": str(home / ".config"),
            "XDG_RUNTIME_DIR": str(home),
            "CONTAINERS_STORAGE_CONF": str(home / "storage.conf"),
            "CONTAINERS_CONF": str(home / "containers.conf"),
            "QUADLET_UNIT_DIRS": str(home / ".config/containers/systemd"),
            "PODMAN": self.podman,
            "PATH": f"{Path(self.podman).parent}{os.pathsep}{os.environ['PATH']}",
        }
        self.install()
        self.generated = home / "generated"
        run(find("quadlet"), "-user", "-no-kmsg-log", self.generated, env=self.env)

    def install(self):
        return run(DEPLOY / "podman/install.sh", self.setup, env=self.env)

    def secret(self, name):
        show = ["secret", "inspect", "--showsecret", "--format", "{{.SecretData}}", name]
        return run(self.podman, *show, env=self.env).strip()

    def unit(self, name):
        """The generated unit's values by key, with systemd's specifiers filled in."""
        text = (self.generated / f"{name}.service").read_text()
        text = text.replace("%i", name.partition("@")[2]).replace("%E", f"{self.home}/.config")
        values = defaultdict(list)
        for key, value in re.findall(r"^(\w+)=(.*)$", text, re.MULTILINE):
            values[key].append(value)
        return values

    def command(self, name):
        """Its `podman run`, with variables expanded as systemd does."""
        unit = self.unit(name)
        variables = read_env(unit["EnvironmentFile"][-1]) if "@" in name else {}
        return shlex.split(re.sub(r"\$\{?(\w+)\}?", lambda m: variables[m[1]], *unit["ExecStart"]))

    def option(self, name, flag):
        words = self.command(name)
        return [words[at + 1] for at, word in enumerate(words) if word == flag]

    @property
    def engines(self):
        return [f"spyre-engine@{name}" for name in SETUPS[self.setup]]

    @property
    def containers(self):
        return [*self.engines, "spyre-gateway", "spyre-grafana", "spyre-prometheus"]


def read_env(path):
    return dict(re.findall(r"^(\w+)=(.*)$", Path(path).read_text(), re.MULTILINE))


@pytest.fixture(scope="module", params=SETUPS)
def host(request, tmp_path_factory):
    return Host(tmp_path_factory.mktemp("h"), request.param)


def test_systemd_accepts_the_units_and_starts_them_at_boot(host):
    wanted = {each.stem for each in (host.generated / "default.target.wants").iterdir()}
    assert wanted == set(host.containers)
    units = [host.generated / f"{name}.service" for name in host.containers]
    verify = [find("systemd-analyze"), "--user", "--recursive-errors=no", "verify"]
    run(*verify, *units, env=host.env)


def test_podman_knows_every_option_and_every_mount_and_secret_exists(host):
    for name in host.containers:
        podman, subcommand, *options = host.command(name)
        image = next(at for at, word in enumerate(options) if re.match(r"[\w.]+/\S+:", word))
        # Podman parses all the options before it acts on the last.
        assert "Usage" in run(podman, subcommand, *options[:image], "--help", env=host.env)
        for mount in host.option(name, "-v"):
            assert not mount.startswith("/") or Path(mount.partition(":")[0]).is_dir()
        for secret in host.option(name, "--secret"):
            assert len(host.secret(secret.partition(",")[0])) == 48


def test_engines_run_as_the_gateway_believes(host, tmp_path, monkeypatch):
    secrets = [f"/run/secrets/{name}" for name in host.option("spyre-gateway", "--secret")]
    config = load_as_deployed(host.config / "gateway/gateway.yaml", secrets, tmp_path, monkeypatch)
    assert sorted(each.name for each in config.engines) == SETUPS[host.setup]
    for entry in config.engines:
        unit = f"spyre-engine@{entry.name}"
        words = host.command(unit)
        variables = read_env(*host.option(unit, "--env-file"))
        variables |= dict(each.split("=", 1) for each in host.option(unit, "--env"))
        variables["VLLM_API_KEY"] = entry.read_api_key()
        assert_matches_a_launch(entry, words[words.index("--model") :], variables)
        assert str(entry.url) == f"http://{host.option(unit, '--name')[0]}:8000/"
        assert host.option(unit, "--secret") == [
            f"{entry.api_key.file.name},type=env,target=VLLM_API_KEY"
        ]
        admin = f"http://{host.option('spyre-gateway', '--name')[0]}:{config.server.admin_port}"
        assert variables["ENGINE_VERDICT_URL"] == f"{admin}/engines/{entry.name}/healthz"
    stop_s = int(*host.option("spyre-gateway", "--stop-timeout"))
    unit_stop_s = int(*host.unit("spyre-gateway")["TimeoutStopSec"])
    assert config.server.shutdown_timeout_s < stop_s < unit_stop_s


def test_only_the_gateway_can_reach_an_engine(host):
    inside = [name for name in host.containers if "spyre-engines" in host.option(name, "--network")]
    assert inside == [*host.engines, "spyre-gateway"]
    assert {"--internal", "isolate=strict"} <= set(host.command("spyre-engines-network"))
    for engine in host.engines:
        assert host.option(engine, "--network") == ["spyre-engines"]
        assert not host.option(engine, "--publish")
    for name in host.containers:
        assert all(each.startswith("127.0.0.1:") for each in host.option(name, "--publish"))


def test_no_engine_stops_with_the_gateway_but_an_unhealthy_one_restarts(host):
    for engine in host.engines:
        unit = host.unit(engine)
        assert unit["Requires"] + unit["BindsTo"] + unit["PartOf"] == [
            "spyre-engines-network.service"
        ]
        assert (host.option(engine, "--health-on-failure"), unit["Restart"]) == (
            ["kill"],
            ["always"],
        )


def test_prometheus_and_grafana_find_their_sources(host):
    settings = host.config / "prometheus/prometheus.yaml"
    run(find("promtool"), "check", "config", settings)
    (scrape,) = read_yaml(settings)["scrape_configs"]
    assert scrape["static_configs"][0]["targets"] == ["spyre-gateway:9090"]
    provisioning = host.config / "grafana/provisioning"
    (source,) = read_yaml(provisioning / "datasources/prometheus.yaml")["datasources"]
    assert source["url"] == f"http://{host.option('spyre-prometheus', '--name')[0]}:9090"
    (provider,) = read_yaml(provisioning / "dashboards/spyre-gateway.yaml")["providers"]
    outside, inside, _ = host.option("spyre-grafana", "-v")[0].split(":")
    boards = Path(provider["options"]["path"].replace(inside, outside)).glob("*.json")
    assert {each.stem for each in boards} == {"tenants", "waiting"}


def test_installing_again_keeps_edits_and_secrets(tmp_path_factory):
    host = Host(tmp_path_factory.mktemp("h"), "extraction")
    unit = host.home / ".config/containers/systemd/spyre-gateway.container"
    edited = [host.config / "gateway/gateway.yaml", host.config / "engines/extraction.env", unit]
    key = host.secret("spyre-admin-key")
    for path in edited:
        path.write_text("# edited")
    assert f"Kept {unit}" in host.install()
    assert {path.read_text() for path in edited} == {"# edited"}
    assert host.secret("spyre-admin-key") == key
