"""Both images, built by buildah on a local base, and run as OpenShift would run them."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.conftest import require
from tests.deploy.programs import DEPLOY, ROOT, TOOLS, find, read_yaml, run, running
from tests.harness import ADMIN_KEY, say, tenant

USER = "1000680000"  # in no /etc/passwd
ENTRYPOINT = "/opt/app-root/spyre_entrypoint.sh"
# As in a container: its own network with only loopback, and a read-only root with two volumes.
CONFINE = f"""
root=$1 state=$2; shift 2
ip link set lo up
mount --bind "$root" "$root"
mount --bind "$state" "$root/var/lib/spyre-gateway"
mount -t tmpfs tmp "$root/tmp"
mount -t proc proc "$root/proc"
mount --rbind /dev "$root/dev"
mount -o remount,bind,ro "$root"
exec chroot --userspec={USER}:0 --groups=0 "$root" env -i "$@"
"""
SIMULATOR = """#!/bin/sh
echo "PYTHONPATH=$PYTHONPATH"
model=$2; shift 2
exec /opt/spyre-gateway/bin/python -I -m gateway.simulator serve "$model" "$@"
"""
CLIENT = """
import httpx, sys
reply = httpx.request(*sys.argv[1:3], content=sys.argv[3], timeout=60, trust_env=False,
                      headers={"authorization": "Bearer key-acme"})
print(reply.raise_for_status().text)
"""


@pytest.fixture(scope="module")
def buildah(tmp_path_factory):
    """Buildah, with a store of its own that holds the image `base`."""
    require(os.geteuid() == 0 and (TOOLS / "base").is_dir(), "A base image for root to build on")
    store = tmp_path_factory.mktemp("store")
    options = [f"--root={store}/root", f"--runroot={store}/run", "--storage-driver=vfs"]

    def call(*arguments):
        return run(find("buildah"), *options, *arguments).strip()

    draft = call("from", "scratch")
    call("add", draft, TOOLS / "base", "/")
    call("config", "--env=PATH=/usr/local/bin:/usr/bin:/bin", draft)
    call("commit", "--rm", draft, "base")
    yield call
    shutil.rmtree(store)


def build(buildah, *options):
    """The image's settings, and a copy of its files."""
    bases = [f"--build-arg={name}=localhost/base" for name in ("BASE", "ENGINE_BASE")]
    trust = "--volume=/etc/ssl/certs:/etc/ssl/certs:ro"  # for a site's own package mirror
    common = ["--isolation=chroot", "--pull-never", "--tag=built", trust, *bases]
    buildah("build", *common, *options, ROOT)
    settings = json.loads(buildah("inspect", "--type=image", "built"))["OCIv1"]["config"]
    return settings, Path(buildah("mount", buildah("from", "built")))


def add_file(root, path, text):
    target = root / path.lstrip("/")
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(text)
    target.chmod(0o755)


@contextmanager
def container(settings, root, state, *variables):
    """Run the image's own command, with a simulator where an engine's image has vLLM."""
    config = read_yaml(DEPLOY / "image/all-in-one.yaml") | {"tenants": {"acme": tenant("acme")}}
    config["server"] |= {"host": "127.0.0.1", "admin_host": "127.0.0.1"}
    add_file(root, "/etc/spyre-gateway/gateway.yaml", json.dumps(config))
    add_file(root, "/run/secrets/spyre-admin-key", ADMIN_KEY)
    add_file(root, ENTRYPOINT, SIMULATOR)
    # Podman makes a new volume from the image's folder.
    run("cp", "--archive", root / "var/lib/spyre-gateway", state)
    command = [*settings["Env"], *variables, *settings["Entrypoint"], *settings["Cmd"]]
    confined = ["unshare", "--mount", "--net", "sh", "-ec", CONFINE, "sh", root, state, *command]
    with running(*confined, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        yield process


def output_until_serving(process):
    output = ""
    for line in process.stdout:
        output += line
        assert '"engine_down"' not in line, output
        if '"engine_up"' in line:
            return output
    pytest.fail(output)


def enter(process):
    return ["nsenter", f"--target={process.pid}", "--net"]


def call(process, method, url, body=None):
    return run(*enter(process), sys.executable, "-c", CLIENT, method, url, json.dumps(body))


def chat(process):
    body = {"model": "granite", "messages": say("hello"), "max_tokens": 8}
    return json.loads(call(process, "POST", "http://127.0.0.1:8080/v1/chat/completions", body))


def test_the_gateway_serves_as_an_arbitrary_user_on_a_read_only_root(buildah, tmp_path):
    settings, root = build(buildah)
    assert settings["User"] == "1001:0"
    assert not (root / "src").exists()
    with container(settings, root, tmp_path / "state") as process:
        output_until_serving(process)
        assert chat(process)["usage"]["completion_tokens"] == 8
        assert "replaceChildren" in call(process, "GET", "http://127.0.0.1:9090/status.js")
        unit = (DEPLOY / "podman/units/spyre-gateway.container").read_text()
        run(*enter(process), "chroot", root, "sh", "-c", re.search("HealthCmd=(.*)", unit)[1])
        proc = Path(f"/proc/{process.pid}")
        assert f"Uid:\t{USER}\t{USER}" in (proc / "status").read_text()
        assert os.statvfs(proc / "root").f_flag & os.ST_RDONLY
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 0
    assert {each.stat().st_uid for each in (tmp_path / "state").iterdir()} == {int(USER)}


def test_all_in_one_keeps_the_engines_python_apart_from_the_gateways(buildah, tmp_path):
    settings, root = build(buildah, "--target=all-in-one")
    add_file(root, "/engine/fastapi.py", "raise ImportError('the engine has its own version')")
    assert not any("/opt/spyre-gateway" in each for each in settings["Env"])
    with container(settings, root, tmp_path / "state", "PYTHONPATH=/engine") as process:
        assert "PYTHONPATH=/engine" in output_until_serving(process)
        assert chat(process)["usage"]["completion_tokens"] == 8
