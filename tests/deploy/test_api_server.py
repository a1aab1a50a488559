"""The manifests before a real control plane on loopback. It has no node, so pods are made and never run."""

import contextlib
import json
import secrets
import shutil
import subprocess

import pytest
import trustme

from ltserve.host.ports import free_port
from tests.deploy.manifests import BACKENDS, FOLDER, PODS
from tests.harness import wait_until

pytestmark = pytest.mark.slow
PROGRAMS = "etcd", "kube-apiserver", "kube-controller-manager", "kubectl"


@contextlib.contextmanager
def started(folder, program, **options):
    argv = [program, *(f"--{name.replace('_', '-')}={value}" for name, value in options.items())]
    with (folder / f"{program}.log").open("w") as log, subprocess.Popen(argv, stdout=log, stderr=log) as process:
        try:
            yield
        finally:
            process.kill()


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    """In a namespace that enforces the `restricted` level of pod security."""
    missing = [program for program in PROGRAMS if not shutil.which(program)]
    assert not missing, f"{missing} not on PATH; conda-forge has them in etcd, kubernetes-server and kubernetes-client"
    folder, token, port = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex(), free_port()
    store, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    authority = trustme.CA(key_type=trustme.KeyType.RSA)
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.private_key_pem.write_to_path(signing := folder / "signing.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tls := folder / "tls.pem")
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "ca.pem"}
    (config := folder / "config").write_text(
        json.dumps(
            {
                "clusters": [{"name": "test", "cluster": cluster}],
                "users": [{"name": "test", "user": {"token": token}}],
                "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": "test"}}],
                "current-context": "test",
            }
        )
    )

    def call(*args, stdin=None, check=True):
        argv = ["kubectl", f"--kubeconfig={config}", f"--cache-dir={folder / 'cache'}", *args]
        done = subprocess.run(argv, input=stdin, capture_output=True, text=True, timeout=120)
        assert not (check and done.returncode), done.stderr
        return done

    with (
        started(
            folder,
            "etcd",
            data_dir=folder / "etcd",
            listen_client_urls=store,
            advertise_client_urls=store,
            listen_peer_urls=peers,
            initial_advertise_peer_urls=peers,
            initial_cluster=f"default={peers}",
        ),
        started(
            folder,
            "kube-apiserver",
            etcd_servers=store,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            endpoint_reconciler_type="none",  # the others refuse loopback
            secure_port=port,
            tls_cert_file=tls,
            tls_private_key_file=tls,
            token_auth_file=folder / "tokens.csv",
            service_account_issuer="test",
            service_account_key_file=signing,
            service_account_signing_key_file=signing,
            service_cluster_ip_range="10.96.0.0/24",
        ),
    ):
        wait_until(lambda: call("get", "--raw=/readyz", check=False).returncode == 0, timeout=120)
        call("create", "namespace", "test")
        levels = (f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn"))
        call("label", "namespace", "test", *levels)
        options = {"controllers": "statefulset,serviceaccount", "leader_elect": "false", "secure_port": 0}
        with started(folder, "kube-controller-manager", kubeconfig=config, **options):
            yield call


def test_the_manifests_are_admitted_and_their_pods_are_made(kubectl):
    def listed(kind):
        return {each["metadata"]["name"]: each for each in json.loads(kubectl("get", kind, "-o=json").stdout)["items"]}

    kubectl("apply", "--validate=strict", "--warnings-as-errors", "-f", FOLDER)
    wait_until(lambda: listed("pods").keys() == PODS.keys(), timeout=120)
    for name, pod in listed("pods").items():
        assert PODS[name].labels.items() <= pod["metadata"]["labels"].items()
    for name, service in listed("services").items():
        selector = ",".join(map("=".join, service["spec"]["selector"].items()))
        assert (
            set(kubectl("get", "pods", "-l", selector, "-o=jsonpath={.items[*].metadata.name}").stdout.split())
            == BACKENDS[name]
        )


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [("livenessProbe", "livenesProbe", "unknown field"), ("drop: [ALL]", "drop: []", "violate PodSecurity")],
)
def test_a_spoilt_manifest_is_refused(kubectl, right, wrong, complaint):
    spoilt = (FOLDER / "replicas.yaml").read_text().replace(right, wrong)
    options = "--validate=strict", "--warnings-as-errors", "--dry-run=server"
    done = kubectl("apply", *options, "-f", "-", stdin=spoilt, check=False)
    assert done.returncode and complaint in done.stderr, done.stderr
