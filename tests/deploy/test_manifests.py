"""The manifests' own arguments, variables and probes, against real servers."""

import contextlib
import json
import re
import signal

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from tests.conftest import ROOT
from tests.deploy.manifests import BACKENDS, PODS, SECRETS, Node, specs
from tests.harness import compile_package, suspended, wait_until
from tests.serving.wire import open_stream


def bearer(key):
    return {"authorization": f"Bearer {SECRETS[key]}"}


def wait_for_startup(node, pod, server):
    wait_until(lambda: server.process.poll() is not None or node.probe(pod, server, "startup") == 200, timeout=120)
    assert server.process.poll() is None, server.log


def answers_on_both_ports_and_needs_its_keys(node, pod, server):
    assert (node.probe(pod, server, "readiness"), node.probe(pod, server, "liveness")) == (200, 200)
    with grpc.insecure_channel(f"127.0.0.1:{node.port(pod, pod.ports['grpc'])}") as channel:
        assert HealthStub(channel).Check(HealthCheckRequest(), timeout=30).status == HealthCheckResponse.SERVING
    keys = {}, bearer("api-key"), bearer("admin-key")
    assert [server.http.get("/v1/fine_tuning/jobs", headers=key).status_code for key in keys] == [401, 403, 200]
    server.http.headers.update(bearer("api-key"))
    assert server.complete("Hello", max_tokens=4, ignore_eos=True)["usage"]["completion_tokens"] == 4


def is_unready_but_alive(node, pod, server):
    wait_until(lambda: node.probe(pod, server, "readiness") == 503)
    assert node.probe(pod, server, "liveness") == 200


def finishes_a_stream_after_sigterm(node, pod, server, *followers):
    request = {"prompt": "Hello", "max_tokens": 300, "ignore_eos": True, "stream_options": {"include_usage": True}}
    with suspended(server):  # or so small a model might finish before the signal
        response = open_stream(server, **request)
        for each in server, *followers:
            each.process.send_signal(signal.SIGTERM)
        wait_until(lambda: "Shutting down" in server.log)
        is_unready_but_alive(node, pod, server)
    with contextlib.closing(response):
        *_, last = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))
    assert last["usage"]["completion_tokens"] == 300
    assert {each.process.wait(30) for each in (server, *followers)} == {0}


def test_replicas_start_side_by_side_and_their_probes_tell_the_truth(tiny_package, tmp_path):
    node, first, second = Node(tmp_path, tiny_package), PODS["ltserve-0"], PODS["ltserve-1"]
    with node.running(first) as one, node.running(second) as two:
        for pod, server in (first, one), (second, two):
            wait_for_startup(node, pod, server)
            answers_on_both_ports_and_needs_its_keys(node, pod, server)
        one.worker().kill()
        is_unready_but_alive(node, first, one)
        finishes_a_stream_after_sigterm(node, second, two)
    assert len({node.path(pod, pod.options["--adapter-dir"]) for pod in (first, second)}) == 1


@pytest.mark.slow
def test_two_hosts_meet_outlive_a_follower_and_drain_together(tiny_package, tmp_path):
    node = Node(tmp_path, compile_package(tiny_package, tmp_path / "pp2.pt2", "--pp", 2))
    front, follower = PODS["ltserve-front-0"], PODS["ltserve-follower-1"]
    with node.running(front) as server:
        wait_until(lambda: "Waiting for host 1" in server.log, timeout=120)
        assert node.probe(front, server, "startup") == 503
        with node.running(follower):
            wait_for_startup(node, front, server)
            answers_on_both_ports_and_needs_its_keys(node, front, server)
        is_unready_but_alive(node, front, server)
        with node.running(follower) as restarted:
            wait_until(lambda: node.probe(front, server, "readiness") == 200, timeout=120)
            finishes_a_stream_after_sigterm(node, front, server, restarted)


@pytest.mark.parametrize("name", BACKENDS)
def test_a_service_reaches_the_right_pods_and_ports(name):
    service = specs("Service")[name]
    pods = [pod for pod in PODS.values() if pod.has(service["selector"])]
    assert {pod.name for pod in pods} == BACKENDS[name]
    assert all(port["targetPort"] in pod.ports for port in service.get("ports", []) for pod in pods)


@pytest.mark.parametrize("pod", PODS.values(), ids=PODS)
def test_a_pod_has_time_to_drain_and_is_the_images_user(pod):
    assert pod.spec["terminationGracePeriodSeconds"] >= pod.sleep + int(pod.options["--drain-timeout"]) + 5
    assert pod.spec["enableServiceLinks"] is False
    user = re.findall(r"^USER (.+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)[-1]
    assert user == "{runAsUser}:{runAsGroup}".format(**pod.spec["securityContext"])


def test_the_hosts_agree(tmp_path):
    hosts = [PODS[name] for name in BACKENDS["ltserve-ranks"]]
    assert {pod.env["RANK"] for pod in hosts} == {str(rank) for rank in range(len(hosts))}
    assert {pod.env["WORLD_SIZE"] for pod in hosts} == {str(len(hosts))}
    node, data = Node(tmp_path, None), PODS["ltserve-front-0"].options["--data-dir"]
    for shared in (
        lambda pod: (pod.container["image"], pod.model, pod.container["resources"]),
        lambda pod: (pod.options["--worker-port"], node.path(pod, data)),
        lambda pod: (pod.sleep, pod.options["--drain-timeout"]),
    ):
        assert all(shared(pod) == shared(hosts[0]) for pod in hosts)


def test_only_the_hosts_reach_the_ranks():
    policy = specs("NetworkPolicy")["ltserve-hosts"]
    ranks, clients = policy["ingress"]
    for selector in policy, *ranks["from"]:
        chosen = {name for name, pod in PODS.items() if pod.has(selector["podSelector"]["matchLabels"])}
        assert chosen == BACKENDS["ltserve-ranks"]
    assert {port["port"] for port in clients["ports"]} == PODS["ltserve-front-0"].ports.keys()
