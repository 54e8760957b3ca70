"""Each overlay, as the real Kustomize builds it."""

import re
import shutil
from functools import cache

import kubernetes_validate
import pytest

from tests.deploy.engines import assert_matches_a_launch, load_as_deployed
from tests.deploy.programs import DEPLOY, kustomize

OVERLAYS = sorted(each.name for each in (DEPLOY / "openshift/overlays").iterdir())
WITH_ENGINES = [each for each in OVERLAYS if each != "kserve"]
KUBERNETES = "1.31"  # OpenShift 4.18
CUSTOM_KINDS = {"Route", "ServiceMonitor", "PrometheusRule"}  # Kubernetes has no schema for these
POD_IP = "192.0.2.7"
PREDICTOR = {"serving.kserve.io/inferenceservice": "instruct", "component": "predictor"}
MONITORING = "openshift-user-workload-monitoring"


class Project:
    def __init__(self, folder):
        self.objects = kustomize(folder)
        self.engines = self.all("Deployment")
        self.gateway = self.engines.pop("spyre-gateway")

    def all(self, kind):
        return {each["metadata"]["name"]: each for each in self.objects if each["kind"] == kind}

    def variables(self, deployment):
        """The container's environment, built in the kubelet's order."""
        found = {}
        for source in container(deployment)["envFrom"]:
            data = self.all("ConfigMap")[source["configMapRef"]["name"]]["data"]
            found |= {source.get("prefix", "") + name: value for name, value in data.items()}
        for each in container(deployment)["env"]:
            if secret := each.get("valueFrom", {}).get("secretKeyRef"):
                found[each["name"]] = f"key of {secret['key']}"
            else:
                found[each["name"]] = expand(each.get("value", POD_IP), found)
        return found

    def arguments(self, deployment):
        return [expand(each, self.variables(deployment)) for each in container(deployment)["args"]]

    def config(self, folder, monkeypatch):
        path = folder / "gateway.yaml"
        path.write_text(self.all("ConfigMap")["spyre-gateway"]["data"]["gateway.yaml"])
        secrets = ["/etc/spyre-keys/admin", "/etc/spyre-keys/engine"]
        engines = self.variables(self.gateway)["GATEWAY_ENGINES"]
        return load_as_deployed(path, secrets, folder, monkeypatch, engines)

    def admits(self, target, port, source, namespace=None):
        """Whether the policies let a pod with the labels `source` in, from here or `namespace`."""

        def is_source(peer):
            if "namespaceSelector" in peer:
                return selects(
                    peer["namespaceSelector"], {"kubernetes.io/metadata.name": namespace}
                )
            return namespace is None and selects(peer["podSelector"], source)

        specs = [each["spec"] for each in self.all("NetworkPolicy").values()]
        specs = [each for each in specs if selects(each["podSelector"], target)]
        rules = [
            rule for each in specs for rule in each["ingress"] if {"port": port} in rule["ports"]
        ]
        return not specs or any("from" not in r or any(map(is_source, r["from"])) for r in rules)


@cache
def built(overlay):
    return Project(DEPLOY / "openshift/overlays" / overlay)


def expand(text, variables):
    return re.sub(r"\$\((\w+)\)", lambda found: variables[found[1]], text)


def pod(deployment):
    return deployment["spec"]["template"]["spec"]


def labels(deployment):
    return deployment["spec"]["template"]["metadata"]["labels"]


def container(deployment):
    return pod(deployment)["containers"][0]


def selects(selector, among):
    return selector.get("matchLabels", selector).items() <= among.items()


def edited(folder, path, old, new, overlay="retrieval"):
    """An overlay, built from a copy with one edit."""
    shutil.copytree(DEPLOY, folder / "deploy")
    file = folder / "deploy" / path
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))
    return Project(folder / "deploy/openshift/overlays" / overlay)


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_objects_fit_the_kubernetes_schemas(overlay):
    for each in built(overlay).objects:
        if each["kind"] not in CUSTOM_KINDS:
            assert kubernetes_validate.validate(each, KUBERNETES, strict=True) == KUBERNETES


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_the_route_and_the_monitor_point_at_the_right_ports(overlay, tmp_path, monkeypatch):
    project = built(overlay)
    server = project.config(tmp_path, monkeypatch).server
    route = project.all("Route")["spyre-gateway"]["spec"]
    monitor = project.all("ServiceMonitor")["spyre-gateway"]["spec"]
    services = project.all("Service").values()
    (service,) = [
        s for s in services if selects(monitor["selector"], s["metadata"].get("labels", {}))
    ]
    assert service["metadata"]["name"] == route["to"]["name"]
    assert selects(service["spec"]["selector"], labels(project.gateway))
    listening = {
        each["name"]: each["containerPort"] for each in container(project.gateway)["ports"]
    }
    ports = {each["name"]: listening[each["targetPort"]] for each in service["spec"]["ports"]}
    assert ports[route["port"]["targetPort"]] == server.port
    assert ports[monitor["endpoints"][0]["port"]] == server.admin_port
    assert pod(project.gateway)["terminationGracePeriodSeconds"] > server.shutdown_timeout_s


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_pods_ask_for_nothing_beyond_restricted_v2(overlay):
    project = built(overlay)
    for deployment in (project.gateway, *project.engines.values()):
        security = pod(deployment)["securityContext"] | container(deployment)["securityContext"]
        security.pop("readOnlyRootFilesystem", None)
        assert security == {
            "runAsNonRoot": True,
            "seccompProfile": {"type": "RuntimeDefault"},
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
        }
        for volume in pod(deployment)["volumes"]:
            (kind,) = volume.keys() - {"name"}
            assert kind in ("configMap", "secret", "emptyDir", "persistentVolumeClaim")
            assert kind != "configMap" or volume[kind]["name"] in project.all("ConfigMap")


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_engines_and_the_admin_port_are_closed(overlay):
    project, stranger = built(overlay), {"app": "portal"}
    gateway, engines = labels(project.gateway), [labels(e) for e in project.engines.values()]
    for engine in engines or [PREDICTOR]:
        assert project.admits(engine, 8000, gateway)
        assert not project.admits(engine, 8000, stranger)
        assert not project.admits(engine, 8000, gateway, "elsewhere")
    assert all(project.admits(gateway, 9090, engine) for engine in engines)
    assert project.admits(gateway, 9090, stranger, MONITORING)
    assert project.admits(gateway, 8080, stranger, "openshift-ingress")
    assert not project.admits(gateway, 9090, stranger, "openshift-ingress")
    assert not project.admits(gateway, 9090, stranger)


@pytest.mark.parametrize("overlay", WITH_ENGINES)
def test_engines_run_as_the_gateway_believes(overlay, tmp_path, monkeypatch):
    project = built(overlay)
    entries = project.config(tmp_path, monkeypatch).engines
    assert len(entries) == len(project.engines)
    for entry in entries:
        service = project.all("Service")[entry.url.host]["spec"]
        (engine,) = [e for e in project.engines.values() if selects(service["selector"], labels(e))]
        variables = project.variables(engine)
        assert_matches_a_launch(entry, project.arguments(engine), variables)
        assert variables["VLLM_API_KEY"] == entry.read_api_key()
        cards = container(engine)["resources"]["limits"]["ibm.com/spyre_pf"]
        assert cards == variables["AIU_WORLD_SIZE"]
        assert entry.discover == (service.get("clusterIP") == "None") == (overlay == "pool")
        assert entry.discover == (engine["spec"]["replicas"] > 1)
        name = f"{entry.name}-{POD_IP}" if entry.discover else entry.name
        assert (
            variables["ENGINE_VERDICT_URL"] == f"http://spyre-gateway:9090/engines/{name}/healthz"
        )


def test_kserve_is_reached_pod_by_pod(tmp_path, monkeypatch):
    project = built("kserve")
    (entry,) = project.config(tmp_path, monkeypatch).engines
    service = project.all("Service")[entry.url.host]["spec"]
    assert (entry.discover, service["clusterIP"], service["selector"]) == (True, "None", PREDICTOR)


def test_one_edit_of_a_shape_reaches_the_engine_and_the_gateway(tmp_path, monkeypatch):
    shape = "openshift/engines/retrieval/shape.env"
    project = edited(tmp_path, shape, "=32\nAIU_WORLD_SIZE=4", "=8\nAIU_WORLD_SIZE=2")
    engine = project.engines["spyre-engine-retrieval"]
    assert {"--max-num-seqs=8", "--tensor-parallel-size=2"} <= set(project.arguments(engine))
    assert container(engine)["resources"]["limits"]["ibm.com/spyre_pf"] == "2"
    assert project.config(tmp_path, monkeypatch).engines[0].max_batch_size == 8
    before = built("retrieval").engines
    assert [name for name in before if before[name] != project.engines[name]] == [
        "spyre-engine-retrieval"
    ]


@pytest.mark.parametrize(
    "edit",
    [
        ("openshift/base/kustomization.yaml", "newTag: ", "newTag: v"),
        ("openshift/base/settings.yaml", "acme:", "globex:"),
        ("engine-health/engine_health.py", "TIMEOUT_S", "PATIENCE_S"),
    ],
    ids=["image", "settings", "health check"],
)
def test_upgrading_the_gateway_changes_no_engine(edit, tmp_path):
    project = edited(tmp_path, *edit)
    assert project.objects != built("retrieval").objects
    assert project.engines == built("retrieval").engines


def test_the_spyre_scheduler_can_be_added_for_engines(tmp_path):
    added = "components: [../../spyre-scheduler]\npatches:"
    project = edited(tmp_path, "openshift/overlays/retrieval/kustomization.yaml", "patches:", added)
    assert {pod(each).get("schedulerName") for each in project.engines.values()} == {
        "spyre-scheduler"
    }
    assert "schedulerName" not in pod(project.gateway)
