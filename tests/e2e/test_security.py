"""A stranger on the cluster's network cannot join a cell, read its KV or make it dial out."""

import select
import socket
from pathlib import Path

import pytest
from cell import PATIENCE, Node, eventually
from faults import CASES, Cell, Client, last_words, ranks_of
from namespaces import lan, with_mount
from pairs import PATIENT, SHORT, Pair, PrefillCell, decode_cell
from reference import request_for


def ready_at(node):
    return node.wait_for_log(r"ready at (\S+)\n")[1]


@pytest.mark.parametrize(
    ("keys", "missing"),
    [
        (["--api-key", "client"], "--api-key"),
        (["--api-key", "client", "--admin-api-key", "admin"], "--admin-api-key"),
    ],
)
def test_only_holders_of_the_strongest_key_may_join(keys, missing):
    with Cell("--tp", 2, nodes=2) as cell:
        leader = cell.start_node(0, *keys)
        for wrong in (keys[:-2], [*keys[:-1], "guess"]):
            stranger = cell.start_node(1, *wrong)
            assert stranger.wait_for_log("error: |joined the cell")[0] == "error: "
            assert f"only holders of its {missing}" in last_words(stranger)
        assert "refused a connection from 127.0.0.1" in leader.log
        cell.start_node(1, *keys)
        ready_at(leader)


def test_with_a_token_the_other_nodes_need_no_key():
    token = {"LOCKSTEP_JOIN_TOKEN": "open sesame"}
    with Cell("--tp", 2, nodes=2) as cell:
        cell.start_node(1, env=token)
        ready_at(cell.start_node(0, "--api-key", "client", env=token))


def test_a_cell_that_has_formed_tells_a_newcomer_nothing():
    with Cell("--tp", 2, nodes=2) as cell:
        cell.start_node(0, "--stall-grace", 1234)
        client = cell.ready()
        cause = last_words(cell.start_node(1, "--stall-grace", 1))
        assert "taken" in cause and "1234" not in cause
        assert client.ok("/cluster")["incidents"] == []


def listening_addresses(pid):
    """Of every TCP listener in that process's network namespace."""
    addresses = set()
    for table, family in (("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6)):
        for row in Path(f"/proc/{pid}/net/{table}").read_text().splitlines()[1:]:
            _, local, _, state, *_ = row.split()
            words = bytes.fromhex(local.partition(":")[0])
            packed = b"".join(words[at : at + 4][::-1] for at in range(0, len(words), 4))
            if state == "0A":
                addresses.add(socket.inet_ntop(family, packed))
    return addresses


@pytest.mark.parametrize(
    ("role", "name_on_node_0"), [("prefill", "10.77.0.1"), ("decode", "127.0.1.1")]
)
def test_a_cell_listens_only_where_its_command_says(tmp_path, role, name_on_node_0):
    flags = ["--tp", 2, "--dist-init-addr", "head:20000", "--host", "localhost"]
    with lan(2) as network, Cell(*flags, "--disaggregation-mode", role, network=network) as cell:
        for rank, host in enumerate(network.hosts):
            host.ip("link add public up type veth peer name decoy", "link set decoy up")
            host.ip("address add 172.17.0.1/16 dev public")
            hosts = tmp_path / f"hosts-{rank}"
            hosts.write_text(f"127.0.0.1 localhost\n{'10.77.0.1' if rank else name_on_node_0} head")
            cell.start_node(rank, prefix=with_mount("--bind", str(hosts), "/etc/hosts"))
        client = cell.ready()
        for host in network.hosts:
            assert listening_addresses(host.pid) - {"127.0.0.1"} == {host.address}
        # The leader's port is still open to a node that has lost its connection.
        ranks = ranks_of(client.nodes[1].process.pid)
        client.nodes[1].process.kill()
        cell.start_node(1, prefix=with_mount("--bind", str(hosts), "/etc/hosts"))
        client.once("ready", epoch=2)
        assert client.pids()[1:] != ranks


def test_a_leader_that_resolves_its_name_to_another_interface_gives_the_remedy(tmp_path):
    with lan(2) as network, Cell("--tp", 2, network=network) as cell:
        network.hosts[0].ip("link add private up type bridge")
        network.hosts[0].ip("address add 172.17.0.1/16 dev private")
        hosts = tmp_path / "hosts"
        hosts.write_text("172.17.0.1 head")
        own_name = with_mount("--bind", str(hosts), "/etc/hosts")
        leader = cell.start_node(0, "--dist-init-addr", "head:20000", prefix=own_name)
        leader.wait_for_log("waiting on head:20000")
        assert "head is 172.17.0.1 here" in leader.log and "0.0.0.0 in its place" in leader.log
        leader.stop()
        leader = cell.start_node(0, "--dist-init-addr", "0.0.0.0:20000")
        cell.ready()
        assert listening_addresses(network.hosts[0].pid) - {"127.0.0.1"} == {"10.77.0.1"}


def was_dialled(listener):
    return bool(select.select([listener], [], [], 0)[0])


def test_a_client_cannot_make_a_decode_cell_dial_out():
    with socket.create_server(("127.0.0.1", 0)) as target, Cell() as cell:
        node = cell.start_node(0, "--disaggregation-mode", "decode", "--transfer-timeout", 1)
        named = {"bootstrap_host": "127.0.0.1", "bootstrap_port": target.getsockname()[1]}
        reply = cell.ready().ok("/generate", request_for(SHORT) | named | {"logprob_start_len": -1})
        assert reply["output_ids"] == SHORT["tokens"]
        assert not was_dialled(target)
        assert "--disaggregation-prefill-addrs" in node.log


def router_over(prefill, decode):
    words = ["route", "--port", 0, "--silence-timeout", 1000]
    return Node(*words, "--prefill", prefill.url, "--decode", decode.url)


def check_routed(router, case):
    client = Client([router])
    client.watch(lambda now: all(cell["state"] == "ready" for cell in now["cells"]), "the cells")
    reply = client.ok("/generate", request_for(case) | {"logprob_start_len": -1})
    assert reply["output_ids"] == case["tokens"]


def test_a_second_router_cannot_bring_its_own_prefill_cell():
    mode = ("--disaggregation-mode", "decode", *PATIENT)
    with PrefillCell(*PATIENT) as own, PrefillCell() as foreign, Cell(*mode) as cell:
        own.start()
        foreign.start()
        decode = cell.ready()
        with router_over(own.ready(), decode) as router:
            check_routed(router, CASES[5])
            with router_over(foreign.ready(), decode) as stranger:
                check_routed(stranger, CASES[6])
            with router_over(own.ready(), decode) as standby:
                check_routed(standby, CASES[7])
        assert "has connected" not in foreign.nodes[0].log
        wanted = sum(len(CASES[index]["prompt"]) - 1 for index in (5, 7))
        decode.watch(lambda now: now["load"]["transferred_tokens"] == wanted, "both transfers")


def test_a_decode_cell_without_the_key_reads_no_kv():
    with PrefillCell("--api-key", "client") as prefill, decode_cell(prefill) as stranger:
        ready_at(prefill.start_node(0))
        cells = Pair(prefill.client(), stranger.ready())
        status, reply = cells.decode.request("/generate", cells.request(SHORT))
        assert status >= 500 and "only holders of its --api-key" in reply["message"]
        assert cells.settled(cells.decode)["transferred_tokens"] == 0


def test_a_router_sends_its_key_to_no_one():
    with socket.create_server(("127.0.0.1", 0)) as impostor:
        impostor.settimeout(PATIENCE)
        url = f"127.0.0.1:{impostor.getsockname()[1]}"
        router = Node("route", "--port", 0, "--worker", url, "--api-key", "sesame")
        with router, impostor.accept()[0] as connection:
            request = eventually(lambda: connection.recv(4096), "the router's request")
    assert request.startswith(b"GET /link") and b"sesame" not in request
