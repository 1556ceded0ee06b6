"""A Ray cluster of two nodes on this machine, beside the embedded server."""

import select
import socket
import tempfile
from contextlib import suppress
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest.mock import MagicMock

import psutil
import pytest

import greta
from greta.serve import cluster, ray_app
from tests.support.servers import CHAT, TEXT, Client, Reply, frozen, has_ended, serving, until

SMALL = dict(max_batch=4, prefill_chunk=64, max_queue=1)
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")
ASK = {
    "messages": [{"role": "user", "content": "ping"}],
    **dict(max_tokens=24, seed=11, n=2, top_logprobs=2, return_token_ids=True, ignore_eos=True),
}


@pytest.fixture(scope="module")
def ray():
    """Kept to loopback.

    Even with usage statistics off, Ray asks the clouds' metadata addresses where it is, unless the
    home folder has a cluster's configuration. And it finds its own address by the route to a public
    one, unless clusters of several machines are off.
    """

    def replicas_on_loopback():
        """A replica's own gRPC port is on every interface, and Ray has no option for that."""
        from ray.serve._private import replica

        bind = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, _: bind(server, "127.0.0.1:0")

    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        for name, value in {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RES_OPTIONS": "attempts:0",  # No name server is asked, not even about localhost.
            "GRETA_CPU_THREADS": "1",
        }.items():
            patch.setenv(name, value)
        import ray  # It reads some of those as it is imported.
        from ray import serve
        from ray.cluster_utils import Cluster

        node = dict(node_ip_address="127.0.0.1", num_cpus=1, num_gpus=0, resources={"TPU": 0})
        nodes = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
        try:
            nodes.add_node(**node)
            hook = {"worker_process_setup_hook": replicas_on_loopback}
            ray.init(nodes.address, _node_ip_address="127.0.0.1", runtime_env=hook)
            yield ray
            serve.shutdown()
        finally:
            ray.shutdown()
            nodes.shutdown()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def connections(process):
    with suppress(psutil.NoSuchProcess):
        return process.net_connections()
    return []


def bits(answer):
    return answer["choices"], answer["usage"], answer["system_fingerprint"]


def worker_of(client):
    """That of whichever replica Ray routes to."""
    reply = client.ask("/health")
    return reply.json["workers"][0]["pid"] if reply.status == 200 else None


def both_workers(client, without=None):
    seen = set()
    until(lambda: seen.add(worker_of(client)) or len(seen - {None, without}) == 2, 120)
    return seen - {None, without}


def test_two_nodes_give_the_embedded_bits_and_survive_the_loss_of_a_replica(ray, tiny):
    with serving(tiny) as embedded:
        want = bits(embedded.ok(CHAT, ASK))

    client = Client(free_port())
    ray.serve.start(
        proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": client.port}
    )
    deployment = {"max_replicas_per_node": 1}
    arguments = dict(model=str(tiny), device="cpu", replicas="2", deployment=deployment, **SMALL)
    ray.serve.run(ray_app(arguments))

    def answers():
        assert [bits(client.ok(CHAT, ASK)) for _ in range(20)] == [want] * 20

    answers()
    workers = both_workers(client)
    replicas = [psutil.Process(pid).parent() for pid in workers]
    nodes = [{p.pid for p in r.parents() if p.name() == "raylet"} for r in replicas]
    assert len(nodes[0]) == len(nodes[1]) == len(nodes[0] | nodes[1]) - 1 == 1
    sockets = (c for p in psutil.Process().children(recursive=True) for c in connections(p))
    assert {c.laddr.ip.removeprefix("::ffff:") for c in sockets} <= {"127.0.0.1", "::1"}
    chunks = client.ask(CHAT, ASK | {"stream": True, "n": 1}).chunks
    assert [t for c in chunks for t in c["choices"][0]["token_ids"]] == want[0][0]["token_ids"]
    assert client.ask(TEXT, {"prompt": [1] * 600}).error(400)["code"] == "context_length_exceeded"

    with frozen(min(workers)), frozen(max(workers)):  # Between them they hold ten sequences.
        sent = {c.sock: c for c in (client.send(CHAT, ASK | {"n": 1}) for _ in range(11))}
        (first, *_), _, _ = select.select(list(sent), [], [], 60)
        assert Reply.read(sent.pop(first)).error(429)["code"] == "queue_full"
    assert [Reply.read(connection).status for connection in sent.values()] == [200] * 10

    (lost,) = (child for child in replicas[0].children() if child.pid in workers)
    replicas[0].kill()
    until(lambda: has_ended(lost))
    answers()
    assert len(both_workers(client, without=lost.pid) - workers) == 1
    answers()


def test_a_replica_asks_for_a_gpu_unless_it_is_for_the_cpu(ray):
    for device, gpus in [("auto", 1), ("vulkan", 1), ("cpu", 0)]:
        options = ray_app({"device": device})._bound_deployment.ray_actor_options
        assert options["num_gpus"] == gpus
    assert ray_app({"split": "4"})._bound_deployment.ray_actor_options["num_gpus"] == 4
    wrong = {"device": "cuda:1"}, {"replicas": "many"}, {"replica": 2}
    for arguments in (*wrong, {"device": "cpu", "split": 2}):
        with pytest.raises(greta.InvalidArgument):
            ray_app(arguments)


@pytest.mark.parametrize("has_amdsmi", [False, True])
def test_rays_own_code_leads_a_replica_to_its_amd_card(ray, machine, capsys, has_amdsmi):
    """amd-ray-sees-no-gpu"""
    from ray._private import accelerators
    from ray._private.thirdparty.pyamdsmi import pyamdsmi

    for card in (0, 1):
        machine.amd(card, 90402, 196_000)
    machine.offer("rocm", "MI300X", 1, 196_000)
    if has_amdsmi:
        amdsmi = MagicMock(__spec__=ModuleSpec("amdsmi", None))
        amdsmi.amdsmi_get_processor_handles.return_value = [0, 1]
        machine.module("amdsmi", amdsmi)
        for name, value in dict(amdsmi=amdsmi, AmdSmiInitFlags=amdsmi, _AMDSMI_AVAILABLE=1).items():
            machine.patch.setattr(pyamdsmi, name, value)
    choose = accelerators.get_accelerator_manager_for_resource
    machine.patch.setattr(choose, "__dict__", {})  # where it remembers its choice
    manager = choose("GPU")
    assert manager.get_current_node_num_accelerators() == 2 * has_amdsmi

    ray_app({"device": "rocm"})
    assert ("ray start --head --num-gpus 2" in capsys.readouterr().err) != has_amdsmi
    machine.set(**{manager.get_visible_accelerator_ids_env_var(): ""})  # to be undone later
    manager.set_current_process_visible_accelerator_ids(["1"])
    assert machine.detect().find(cluster.assigned("rocm")).pci_address == "0000:02:00.0"
