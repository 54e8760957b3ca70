"""The real programs that check a deployment. `.ci/install-tools` installs them."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

from ruamel.yaml import YAML

from tests.conftest import require

ROOT = Path(__file__).resolve().parents[2]
DEPLOY = ROOT / "deploy"
TOOLS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "spyre-gateway"
_FOLDERS = [TOOLS / "conda/bin", TOOLS / "conda/libexec/podman", "/usr/libexec/podman", "/usr/sbin"]


def find(name):
    found = shutil.which(name) or shutil.which(name, path=os.pathsep.join(map(str, _FOLDERS)))
    return require(found, name)


def run(*command, **options):
    """The output of a command that must succeed."""
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, f"{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
    return done.stdout


@contextmanager
def running(*command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def documents(text):
    return list(YAML(typ="safe").load_all(text))


def read_yaml(path):
    return documents(path.read_text())[0]


def kustomize(folder):
    return documents(run(find("kustomize"), "build", folder))
