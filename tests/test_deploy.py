"""The files in docker/, as far as they can be checked without a container engine.

test_install.py runs their commands.
"""

import json
import re
import secrets
import shlex
import subprocess
import time
from contextlib import ExitStack
from importlib import metadata

import click
import pytest
import yaml

from deployments import OVERLAYS, compose, listed, manifests, needs, only, pods, run, setting
from harness import ROOT
from slipway_backend import metrics
from slipway_backend.meter import Meter
from slipway_build import launcher
from slipway_build.cli import slipway as cli
from slipway_build.recipe import Recipe

DEVICES = ["cpu", "gpu"]
needs_cluster = needs("kubectl", "kube-apiserver", "etcd", "openssl")


def parsed(arguments):
    """A slipway command's options, with their defaults."""
    name, *rest = arguments
    return cli.get_command(click.Context(cli), name).make_context(name, rest).params


def ports_of(serve):
    options = parsed(serve)
    assert options["host"].is_unspecified and options["metrics"]
    return {"grpc": options["port"], "metrics": options["metrics_port"] or 8002}


@pytest.mark.parametrize("device", DEVICES)
def test_an_image_is_on_a_patched_triton_and_is_not_root(device):
    base = re.fullmatch(r"nvcr.io/nvidia/tritonserver:(\d\d\.\d\d)-py3", setting(device, "FROM"))
    assert base[1] >= "26.06"
    assert int(setting(device, "USER").partition(":")[0]) > 0
    ports = ports_of(listed(device, "CMD"))
    assert setting(device, "EXPOSE").split() == list(map(str, ports.values()))
    assert parsed(listed(device, "HEALTHCHECK")[1:])["address"] == f"127.0.0.1:{ports['grpc']}"


@needs("docker-compose")
@pytest.mark.parametrize("device", DEVICES)
def test_compose_builds_and_serves_in_one_image_and_publishes_on_loopback(device):
    services = compose(device)
    build, serve, locust = services["build"], services["serve"], services["locust"]
    assert {service["image"] for service in services.values()} == {f"slipway-{device}"}
    assert build["build"]["context"] == str(ROOT)
    assert (ROOT / build["build"]["dockerfile"]).is_file()
    assert build["build"].get("args", {}).get("DEVICE", "cpu") == device
    assert (parsed(build["command"])["target"] or "cpu") == device
    assert build.get("deploy") == serve.get("deploy") and ("deploy" in serve) == (device == "gpu")
    assert all(int(service["shm_size"]) >= 2**30 for service in (build, serve))
    assert {port["host_ip"] for port in serve["ports"] + locust["ports"]} == {"127.0.0.1"}
    ports = ports_of(listed(device, "CMD"))
    assert [port["target"] for port in serve["ports"]] == list(ports.values())
    assert f"--host=serve:{ports['grpc']}" in locust["command"]
    grace = int(serve["stop_grace_period"].removesuffix("s"))
    assert grace > parsed(listed(device, "CMD"))["drain"]


@needs("kubectl")
@pytest.mark.parametrize("overlay", OVERLAYS)
def test_pods_build_where_they_serve_and_have_time_to_drain(overlay, tmp_path):
    objects, device = manifests(overlay), "gpu" if overlay == "gpu" else "cpu"
    build, serve = (pods(objects)[name]["spec"] for name in ("build", "serve"))
    everyone = [
        c for pod in (build, serve) for c in pod["containers"] + pod.get("initContainers", [])
    ]
    (image,) = {container["image"] for container in everyone}
    assert image.endswith(f"/slipway-{device}:{metadata.version('triton-slipway')}")
    assert build.get("nodeSelector") == serve.get("nodeSelector")
    for name, text in only(objects, "ConfigMap")["data"].items():
        (tmp_path / name).write_text(text)
        assert (Recipe.read(tmp_path / name).target or "cpu") == device

    (builder,), (server,) = build["containers"], serve["containers"]
    for container in (builder, server):
        assert ("nvidia.com/gpu" in container["resources"]["limits"]) == (device == "gpu")
    assert builder["resources"]["limits"]["cpu"] == server["resources"]["limits"]["cpu"]
    ports = ports_of(server["args"])
    assert {port["name"]: port["containerPort"] for port in server["ports"]} == ports
    for probe in (server[f"{kind}Probe"] for kind in ("startup", "readiness", "liveness")):
        assert parsed(probe["exec"]["command"][1:])["timeout"] < probe["timeoutSeconds"]
    leaving = server["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert serve["terminationGracePeriodSeconds"] > leaving + parsed(server["args"])["drain"]


@needs("kubectl")
def test_the_gpu_autoscaler_reads_a_metric_that_models_export():
    (metric,) = only(manifests("gpu"), "HorizontalPodAutoscaler")["spec"]["metrics"]
    assert metric["pods"]["metric"]["name"] in {series.name for series in metrics.levels(Meter())}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A real API server on loopback, with no nodes. Yields `kubectl`, as a function."""
    folder, token = tmp_path_factory.mktemp("cluster"), secrets.token_hex(16)
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    run("openssl", "genrsa", "-out", folder / "accounts.key", "2048")
    store, peer = (f"http://127.0.0.1:{launcher.free_port()}" for _ in range(2))
    port = launcher.free_port()
    etcd = f"""etcd --data-dir=etcd --listen-client-urls={store} --advertise-client-urls={store}
        --listen-peer-urls={peer} --initial-advertise-peer-urls={peer}
        --initial-cluster=default={peer}"""
    api = f"""kube-apiserver --etcd-servers={store} --cert-dir=. --token-auth-file=tokens.csv
        --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={port}
        --endpoint-reconciler-type=none --authorization-mode=RBAC --service-account-issuer=test
        --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key
        --service-cluster-ip-range=10.0.0.0/24"""
    connection = f"""--kubeconfig=/dev/null --server=https://127.0.0.1:{port} --token={token}
        --certificate-authority=apiserver.crt --cache-dir=cache --warnings-as-errors"""

    def kubectl(*arguments, objects=()):
        command = ["kubectl", *connection.split(), *arguments]
        given = yaml.safe_dump_all(objects)
        return subprocess.run(command, input=given, cwd=folder, capture_output=True, text=True)

    with ExitStack() as stack:
        log, processes = stack.enter_context((folder / "log").open("w")), []
        for command in (etcd, api):
            process = subprocess.Popen(command.split(), cwd=folder, stdout=log, stderr=log)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        while kubectl("get", "--raw=/readyz").returncode:
            assert all(each.poll() is None for each in processes), (folder / "log").read_text()
            time.sleep(0.5)
        succeeded(kubectl("create", "-f-", objects=[only(manifests("cpu"), "Namespace")]))
        # Otherwise a controller's work.
        succeeded(kubectl("create", "serviceaccount", "default", "--namespace=slipway"))
        yield kubectl


def succeeded(done):
    assert done.returncode == 0, done.stderr
    return done.stdout


def submit(kubectl, objects):
    """With each workload's pod, since some rules are checked only on a pod."""
    built_in = [each for each in objects if each["kind"] != "InferenceService"]
    flags = ["--server-side", "--dry-run=server", "--validate=strict"]
    return kubectl("apply", *flags, "-f-", objects=[*built_in, *pods(objects).values()])


@needs_cluster
@pytest.mark.parametrize("overlay", OVERLAYS)
def test_a_real_api_server_accepts_the_manifests(cluster, overlay):
    assert "pod/serve" in succeeded(submit(cluster, manifests(overlay)))


@needs_cluster
@pytest.mark.parametrize(
    ("overlay", "right", "wrong", "complaint"),
    [
        ("cpu", '"readinessProbe"', '"readynessProbe"', "readynessProbe"),
        ("cpu", '"maxReplicas": 8', '"maxReplicas": 1', "maxReplicas"),
        ("cpu", '"runAsNonRoot": true', '"runAsNonRoot": false', "PodSecurity"),
        ("gpu", '"nvidia.com/gpu": 1', '"nvidia.com/gpu": 0.5', "must be an integer"),
        ("kserve", '"startupProbe"', '"startProbe"', "startProbe"),
    ],
)
def test_it_refuses_a_spoiled_manifest(cluster, overlay, right, wrong, complaint):
    done = submit(cluster, json.loads(json.dumps(manifests(overlay)).replace(right, wrong)))
    assert done.returncode != 0 and complaint in done.stderr


@needs("kubectl")
@pytest.mark.parametrize("overlay", OVERLAYS)
def test_names_and_selectors_find_what_they_mean(overlay):
    """The API server leaves these to controllers."""
    objects = manifests(overlay)
    started = pods(objects)
    ports = {port["name"] for port in started["serve"]["spec"]["containers"][0]["ports"]}

    def selected(labels):
        return [
            n for n, pod in started.items() if labels.items() <= pod["metadata"]["labels"].items()
        ]

    for each in objects:
        name, spec = each["metadata"]["name"], each.get("spec")
        match each["kind"]:
            case "Service":
                assert spec["clusterIP"] == "None" and selected(spec["selector"]) == ["serve"]
                assert {port["targetPort"] for port in spec["ports"]} == ports
            case "PodDisruptionBudget":
                assert selected(spec["selector"]["matchLabels"]) == ["serve"]
            case "NetworkPolicy":
                assert selected(spec["podSelector"]["matchLabels"]) == [
                    name.removeprefix("slipway-")
                ]
                opened = {
                    port["port"] for rule in spec.get("ingress", []) for port in rule["ports"]
                }
                assert opened == (ports if name == "slipway-serve" else set())
            case "HorizontalPodAutoscaler":
                target = spec["scaleTargetRef"]
                assert only(objects, target["kind"])["metadata"]["name"] == target["name"]
    claim = only(objects, "PersistentVolumeClaim")["metadata"]["name"]
    for pod in started.values():
        volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
        (container,) = pod["spec"]["containers"]
        at = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
        assert at["/models"]["persistentVolumeClaim"]["claimName"] == claim
        assert at["/dev/shm"]["emptyDir"]["medium"] == "Memory" and "/tmp" in at


@needs_cluster
def test_the_documented_rollback_makes_a_pod_that_may_write_the_models(cluster):
    page = (ROOT / "docs" / "deploying.md").read_text().replace("\\\n", "")
    command = re.search(r"(?m)^kubectl (.* --copy-to.*)", page)[1].replace("BUILD_POD", "build")
    succeeded(cluster("create", "-f-", objects=[pods(manifests("cpu"))["build"]]))
    try:
        succeeded(cluster(*shlex.split(command)))
        copy = json.loads(succeeded(cluster("get", "pod/rollback", "-nslipway", "-ojson")))
    finally:
        succeeded(cluster("delete", "pods", "--all", "-nslipway"))
    (container,) = copy["spec"]["containers"]
    assert container["command"][:2] == ["slipway", "rollback"] and "args" not in container
    assert parsed(container["command"][1:])["name"] == "minilm"
    assert {"name": "models", "mountPath": "/models"} in container["volumeMounts"]
