"""The image installs only wheels, and must build on Power."""

import sys
import tomllib
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.deploy.programs import ROOT, run

POWER = {"platform_machine": "ppc64le", "python_version": "3.12", "python_full_version": "3.12.0"}
PLATFORMS = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 35))]  # UBI 9's glibc


def needed_on_power(requirements, extras=()):
    for requirement in map(Requirement, requirements):
        places = [POWER | {"extra": extra} for extra in ("", *extras)]
        if not requirement.marker or any(map(requirement.marker.evaluate, places)):
            yield canonicalize_name(requirement.name)
            yield from needed_on_power(
                metadata.requires(requirement.name) or (), requirement.extras
            )


def test_every_runtime_dependency_is_pinned_and_has_a_wheel_for_power(tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = set(needed_on_power(project["dependencies"]))
    pins = {line.split("==")[0]: line for line in (ROOT / "constraints.txt").read_text().split()}
    assert "uvloop" not in needed
    assert needed <= pins.keys()
    run(
        *(sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"),
        *(f"--platform={each}_ppc64le" for each in PLATFORMS),
        *(f"--python-version={POWER['python_version']}", f"--dest={tmp_path}"),
        *(pins[name] for name in needed),
    )
    wheels = [each.name for each in tmp_path.iterdir()]
    assert len(wheels) == len(needed)
    assert all(each.endswith(("ppc64le.whl", "-none-any.whl")) for each in wheels)
