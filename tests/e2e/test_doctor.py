"""`lockstep doctor`, with real processes on loopback and in network namespaces."""

import json
import random
import shutil
import signal
import socket
import struct
import subprocess
from contextlib import ExitStack, suppress

import pytest
from cell import ROOT, Node, eventually, free_port, run
from namespaces import two_hosts

MACHINES = ROOT / "tests" / "preflight" / "machines"
QUIET = ("doctor", "--device", "cpu", "--json")


def flags(nodes, leader=None):
    return [*QUIET, "--nnodes", nodes, "--dist-init-addr", leader or f"127.0.0.1:{free_port()}"]


def report_of(node):
    status = node.wait()
    report = json.loads(node.log.splitlines()[-1])
    assert status == (0 if report["ok"] else 1)
    return report


def together(words, each):
    """The one report of nodes that each have their own flags, `env` and `prefix`."""
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(Node(*words, "--node-rank", rank, *own.pop("flags", ()), **own))
            for rank, own in enumerate(each)
        ]
        first, *others = map(report_of, nodes)
    assert all(other == first for other in others)
    return first


def rows(report, status):
    return {row["check"]: row for row in report["checks"] if row["status"] == status}


def measured_pairs(report):
    for link in report["links"]:
        assert link["latency_us"] > 0 and link["bytes_per_second"] > 0
    return [(link["from"]["node"], link["to"]["node"]) for link in report["links"]]


def test_one_node_prints_text_that_cannot_drive_a_terminal():
    result = run("doctor", "--device", "cpu", env={"NCCL_SOCKET_IFNAME": "no\x1b[2J\npe"})
    assert result.returncode == 0, result.stdout + result.stderr
    assert "NCCL_SOCKET_IFNAME=no [2J pe selects none" in result.stdout
    assert "within node 0" in result.stdout
    assert ", 0 failed, " in result.stdout


def test_every_pair_of_three_nodes_is_measured():
    report = together(flags(3), [{} for _ in range(3)])
    assert {"members", "reachability"} <= rows(report, "pass").keys()
    # On a busy machine one pair may be slow, which is a warning. Wrong data would be a failure.
    transport = {row["status"] for row in report["checks"] if row["check"] == "transport"}
    assert transport in ({"pass"}, {"warn"})
    assert measured_pairs(report) == [(0, 0), (0, 1), (0, 2), (1, 1), (1, 2), (2, 2)]


def test_vllms_flags():
    words = [*QUIET, "--dialect", "vllm", "-dp", 2, "-dpl", 1]
    words += ["--data-parallel-address", "127.0.0.1", "--data-parallel-rpc-port", free_port()]
    with Node(*words) as leader, Node(*words, "--data-parallel-start-rank", 1) as follower:
        assert report_of(leader) == report_of(follower)
        assert (0, 1) in measured_pairs(report_of(leader))


def test_a_missing_node_is_named_and_the_others_are_checked():
    words = flags(4)
    with (
        Node(*words, "--node-rank", 2) as follower,
        Node(*words, "--dist-timeout", 5) as leader,
    ):
        report = report_of(leader)
        assert report == report_of(follower)
        assert "waiting for nodes 1, 3" in follower.log
    assert rows(report, "fail")["members"]["detail"].startswith("nodes 1, 3 did not join")
    assert (0, 2) in measured_pairs(report)


def test_a_follower_without_a_leader_still_checks_itself():
    with Node(*flags(2), "--node-rank", 1, "--dist-timeout", 0.2) as follower:
        report = report_of(follower)
    assert "node 0 was not reached" in rows(report, "fail")["members"]["detail"]
    assert measured_pairs(report) == [(1, 1)]


def test_a_node_that_dies_is_named():
    words = flags(3)
    with Node(*words) as leader, Node(*words, "--node-rank", 1) as victim:
        leader.wait_for_log("node 1 .* has joined")
        victim.process.send_signal(signal.SIGKILL)
        with Node(*words, "--node-rank", 2) as survivor:
            report = report_of(leader)
            assert report == report_of(survivor)
    assert rows(report, "fail")["members"]["detail"].startswith("node 1 was lost")


def test_a_node_that_disagrees_is_turned_away():
    leader_at = f"127.0.0.1:{free_port()}"
    with Node(*flags(2, leader_at)) as leader, Node(*flags(3, leader_at), "--node-rank", 1) as odd:
        assert odd.wait() == 2
        assert "--nnodes 3, and node 0 has 2" in odd.log
        assert any("turned away" in row["detail"] for row in report_of(leader)["checks"])


def test_a_port_in_use_is_a_failure():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        report = together(flags(2, f"127.0.0.1:{holder.getsockname()[1]}"), [{}])
    assert "Address already in use" in rows(report, "fail")["members"]["detail"]


def test_garbage_and_wrong_tokens_do_not_disturb_the_check():
    port = free_port()
    words = flags(2, f"127.0.0.1:{port}")
    token = {"LOCKSTEP_JOIN_TOKEN": "right"}
    noise = random.Random(4).randbytes

    def connect():
        with suppress(ConnectionRefusedError):
            return socket.create_connection(("127.0.0.1", port))

    with Node(*words, env=token) as leader, ExitStack() as strangers:
        frames = [struct.pack("<I", size) + noise(size) for size in (0, 8, 40, 4000)]
        for garbage in [b"", b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 4, b"\x09\0\0\0cut", *frames]:
            strangers.enter_context(eventually(connect, "the port")).sendall(garbage)
        for wrong in ("wrong", ""):
            result = run(*words, "--node-rank", 1, env={"LOCKSTEP_JOIN_TOKEN": wrong})
            assert result.returncode == 2
            assert "LOCKSTEP_JOIN_TOKEN" in result.stderr
        with Node(*words, "--node-rank", 1, env=token) as follower:
            assert report_of(follower)["ok"] and report_of(leader)["ok"]


def test_the_node_without_an_imex_channel_is_named():
    roots = [MACHINES / "gb200", MACHINES / "gb200_without_imex"]
    report = together(flags(2), [{"flags": ("--system-root", root)} for root in roots])
    assert rows(report, "fail").keys() == {"imex"}
    assert rows(report, "fail")["imex"]["nodes"] == [1]
    assert "channel0 c 234 0" in rows(report, "fail")["imex"]["fix"]
    assert rows(report, "pass")["imex"]["nodes"] == [0]


@pytest.fixture
def hosts():
    with two_hosts("bond0") as made:
        yield made


def across(hosts, *words, env=None):
    each = [{"prefix": hosts[0].prefix}, {"prefix": hosts[1].prefix, "env": env}]
    return together([*flags(2, f"{hosts[0].address}:20000"), *words], each)


def ip(host, command):
    program = shutil.which("ip") or shutil.which("ip", path="/usr/sbin:/sbin")
    return subprocess.run([*host.prefix, program, *command.split()], check=False).returncode


def test_two_hosts(hosts):
    assert ip(hosts[1], "link set bond0 mtu 1400") == 0
    report = across(hosts)
    assert report["ok"]
    assert [node["address"] for node in report["nodes"]] == [host.address for host in hosts]
    assert rows(report, "warn")["same mtu"]["detail"] == "1400 on node 1, but 1500 on node 0"
    assert (0, 1) in measured_pairs(report)


def test_a_wrong_interface(hosts):
    report = across(hosts, env={"UCX_NET_DEVICES": "eth9", "NCCL_SOCKET_IFNAME": "eth9"})
    assert rows(report, "fail")["ucx devices"]["nodes"] == [1]
    assert any("error" in link for link in report["links"])
    unused = rows(report, "warn")["nccl interface"]  # CPU ranks do not use NCCL.
    assert "NCCL_SOCKET_IFNAME==bond0" in unused["fix"]


def test_a_firewall_that_passes_only_the_leaders_port(hosts):
    if ip(hosts[1], "rule add ipproto tcp dport 32768-60999 prohibit"):
        pytest.skip("this kernel has no routing rules for ports")
    report = across(hosts, "--watchdog-timeout", 6)
    blocked = [row for row in report["checks"] if row["status"] == "fail"]
    assert [(row["check"], row["nodes"]) for row in blocked] == [
        ("reachability", [0]),
        ("reachability", [1]),
    ]
    assert "transport" in rows(report, "not checked")


def test_ucx_conf_outweighs_the_default_transports(tmp_path):
    (tmp_path / "ucx.conf").write_text("UCX_TLS=absent\n")
    result = run("doctor", "--device", "cpu", env={"UCX_CONFIG_DIR": str(tmp_path)})
    assert result.returncode == 1 and "starting UCX" in result.stdout, result.stdout


def test_a_gpu_that_the_build_has_no_code_for_fails(tmp_path):
    (tmp_path / "simulated-gpus").write_text("name=B200 capability=100 code=sm_90a\n")
    result = run("doctor", "--system-root", tmp_path)
    assert result.returncode == 1 and "-DCMAKE_CUDA_ARCHITECTURES=100" in result.stdout
