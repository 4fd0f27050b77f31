"""Nodes that differ, or cannot reach each other, are refused with one cause before any load."""

import json
import random
import re
import shutil
import socket
import struct
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import cell as cell_module
import pytest
from cell import PATIENCE, PROGRAM, ROOT, run
from faults import CASES, Cell, Load, common_cause, last_words, ranks_of
from namespaces import lan, with_mount
from reference import FOLDER

SHARDED = FOLDER / "deepseek_v2_lite"
MACHINES = ROOT / "tests/preflight/machines"


def refusal(cell):
    nodes = cell.start()
    cause = common_cause(nodes)
    assert not any("ready at" in node.log or "loading weights" in node.log for node in nodes)
    return cause


def cell_wide_flags():
    """Each flag that node 0 decides for the cell, with a value that the leader below lacks."""
    values = {"FORMAT": "dummy", "JSON": "{}", "TYPE": "bfloat16", "DEVICE": "auto"}
    values |= {"METHOD": "fp8", "FAULT": "crash", "N": "7", "N...": "7", "SECONDS": "7"}
    page = run("flags").stdout.partition("## vLLM's flags")[0]
    for table in re.findall(r"† \| Meaning \|\n((?:\|.*\n)+)", page):
        for names, value, meaning in re.findall(r"\| (`.*`) ?(\S*) \| (.*) \|", table):
            if not meaning.startswith(("No effect", "Refused", "Only")):  # These cannot differ.
                # Help lists a flag's choices first.
                choice = re.split("[ ,:]", meaning)[0]
                guesses = [values[value]] if value in values else ["0.5", choice, "none", "auto"]
                if "--init-expert-location" in names:
                    guesses = ["trivial"]
                yield names.split("`")[1], guesses if value else [None]


def test_every_cell_wide_flag_is_compared():
    compared = []
    for flag, guesses in cell_wide_flags():
        with Cell("--tp", 2, nodes=2) as cell:
            for value in guesses:
                follower = cell.start_node(1, flag, *[value] * (value is not None))
                if follower.wait_for_log("waiting for node 0|error")[0] != "error":
                    break
            else:
                pytest.fail(f"give {flag} a valid value in this test: {follower.log}")
            if " has no effect" in follower.log:
                continue
            pattern = f"disagree on {flag}: it is .+ on node 0 and {re.escape(value or 'on')} on"
            assert re.search(pattern, refusal(cell))
            compared.append(flag)
    assert {"--dtype", "--nnodes", "--tp-size", "--stall-grace", "--page-size"} < set(compared)


def test_a_follower_inherits_the_flags_that_it_leaves_out():
    with Cell(nodes=2) as cell:
        cell.start_node(0, "--tp", 4, "--dp", 2, "--enable-dp-attention")
        cell.nodes[0].wait_for_log(r"waiting on \S+ for node 1\n")
        client = cell.ready()
        assert len(client.pids()) == 4
        client.check_stream(CASES[3])


def test_a_ready_cell_knows_the_pid_of_every_rank():
    for _ in range(5):  # A quick start can end before the first regular heartbeat.
        with Cell("--tp", 2, nodes=2) as cell:
            client = cell.ready()
            assert client.pids() == [ranks_of(node.process.pid)[0] for node in client.nodes]


def test_a_node_that_comes_after_the_conflict_hears_of_it_too():
    with Cell("--tp", 3, nodes=3) as cell:
        cell.start_node(0)
        cell.start_node(1, "--tp", 6).wait()
        assert "it is 3 on node 0 and 6 on node 1" in refusal(cell)


def test_two_nodes_with_one_rank():
    with Cell("--tp", 3, nodes=3) as cell:
        first = cell.start_node(1)
        nodes = [first, cell.start_node(1), cell.start_node(0)]
        assert "--node-rank that is taken" in common_cause(nodes)


def patched(source, target, old, new):
    content = Path(source).read_bytes()
    assert old in content
    target.write_bytes(content.replace(old, new))
    target.chmod(0o755)
    return target


def test_another_build(tmp_path, monkeypatch):
    note = re.search(rb"(?s)\x04\0\0\0.\0\0\0\x03\0\0\0GNU\0.{6}", PROGRAM.read_bytes())[0]
    other = patched(PROGRAM, tmp_path / "lockstep", note, note[:-6] + b"\xab" * 6)
    with Cell("--tp", 2, nodes=2) as cell:
        cell.start_node(0)
        monkeypatch.setattr(cell_module, "PROGRAM", other)
        cause = refusal(cell)
    assert "build of lockstep" in cause and note[-6:].hex() in cause and "ab" * 6 in cause


def test_another_library(tmp_path):
    listing = subprocess.run(["ldd", PROGRAM], capture_output=True, text=True, check=True).stdout
    name, path = re.search(r"(libucp\S+) => (\S+)", listing).groups()
    probe = f"import ctypes as c; f = c.CDLL({path!r}).ucp_get_version_string"
    probe += "; f.restype = c.c_char_p; print(f().decode(), end='')"
    version = subprocess.run([sys.executable, "-c", probe], capture_output=True, check=True).stdout
    patched(path, tmp_path / name, version + b"\0", b"9" + version[1:] + b"\0")
    with Cell("--tp", 2, nodes=2) as cell:
        cell.start_node(1, env={"LD_LIBRARY_PATH": str(tmp_path)})
        assert f"UCX: it is {version.decode()} on node 0 and 9." in refusal(cell)


def test_a_transport_that_connects_and_delivers_nothing():
    flags = ["--inject-fault", "drop,rank=2,phase=rehearse", "--stall-grace", 0]
    with Cell("--tp", 4, *flags, nodes=2) as cell:
        cause = refusal(cell)
    assert re.search(r"a message from rank 2 .* has not arrived, .*phase rehearse", cause)


def last_tensor_of(shard):
    content = shard.read_bytes()
    header = json.loads(content[8 : 8 + struct.unpack("<Q", content[:8])[0]])
    header.pop("__metadata__", None)
    return max(header, key=lambda name: header[name]["data_offsets"][1])


@pytest.mark.parametrize("node", [0, 1])
@pytest.mark.parametrize("damage", ["removed", "truncated", "flipped", "config", "tokenizer"])
def test_one_node_has_other_files(tmp_path, node, damage):
    good, bad = (shutil.copytree(SHARDED, tmp_path / name) for name in ("good", "bad"))
    shard = max(bad.glob("*.safetensors"))
    content, names = shard.read_bytes(), [shard.name]
    if damage == "removed":
        shard.unlink()
    elif damage == "truncated":
        shard.write_bytes(content[:-1])
    elif damage == "flipped":
        shard.write_bytes(content[:-2] + bytes([content[-2] ^ 1]) + content[-1:])
        names.append(last_tensor_of(shard))
    else:
        names = [f"{damage}.json"]
        (good / "tokenizer.json").write_text("{}")
        with (bad / names[0]).open("a") as file:
            file.write("\n")
    with Cell("--tp", 2, "--model-path", good, nodes=2) as cell:
        cell.start_node(node, "--model-path", bad)
        cause = refusal(cell)
    assert [name for name in names if name not in cause] == [], cause


def test_nodes_use_their_route_to_the_leader_whatever_their_names_resolve_to(tmp_path):
    hosts = tmp_path / "hosts"
    with lan(2) as network, Cell("--tp", 2, network=network) as cell:
        hosts.write_text("127.0.1.1 node-0 node-1\n")
        for rank, host in enumerate(network.hosts):
            host.ip("link add docker0 up type veth peer name decoy", "link set decoy up")
            host.ip("address add 172.17.0.1/16 dev docker0")
            cell.start_node(rank, prefix=with_mount("--bind", str(hosts), "/etc/hosts"))
        cell.ready().check_stream(CASES[2])
        assert "LOCKSTEP_JOIN_TOKEN" in cell.nodes[0].log


def test_a_pair_that_cannot_reach_each_other_is_named_with_both_addresses():
    flags = ["--tp", 3, "--stall-timeout", 1, "--stall-grace", 0]
    with lan(3) as network, Cell(*flags, network=network) as cell:
        network.set_pair(1, 2, reachable=False)
        cause = refusal(cell)
    assert "node-1 (10.77.0.2)" in cause and "node-2 (10.77.0.3)" in cause, cause


@pytest.mark.parametrize("form", ["literal", "link-local", "name with a dead family"])
def test_ipv6(tmp_path, form):
    hosts = tmp_path / "hosts"
    hosts.write_text("10.77.9.9 head\nfd77::1 head\n")
    leader = {"literal": "[fd77::1]", "link-local": "[fe80::1%eth0]"}.get(form, "head")
    with lan(2, ipv6=True) as network, Cell("--tp", 2, network=network) as cell:
        for rank, host in enumerate(network.hosts):
            host.ip(f"address add fe80::{rank + 1}/64 dev eth0 nodad")
            prefix = with_mount("--bind", str(hosts), "/etc/hosts")
            cell.start_node(rank, "--dist-init-addr", f"{leader}:20000", prefix=prefix)
        cell.ready().check_stream(CASES[2])


@pytest.mark.parametrize("address", ["::1:20000", "[::1]", "[::1]:70000"])
def test_a_bad_address_is_refused_at_once(address):
    with Cell("--tp", 2, "--dist-init-addr", address, nodes=2) as cell:
        assert "[ADDRESS]:PORT" in last_words(cell.start_node(1))


@pytest.mark.parametrize("flag", ["--port", "--dist-init-addr"])
def test_a_port_in_use_is_refused_before_any_rank_starts(flag):
    with socket.create_server(("127.0.0.1", 0)) as holder, Cell("--tp", 2, nodes=2) as cell:
        port = holder.getsockname()[1]
        cause = last_words(
            cell.start_node(0, flag, port if flag == "--port" else f"127.0.0.1:{port}")
        )
    assert str(port) in cause and "in use" in cause


def test_sixteen_cells_start_together():
    with ExitStack() as stack:
        cells = [stack.enter_context(Cell("--tp", 2)) for _ in range(16)]
        for cell in cells:
            cell.start()
        assert len({cell.ready().port for cell in cells}) == 16


def test_a_worker_of_an_earlier_run_is_turned_away():
    with lan(2) as network, Cell("--tp", 2, "--stall-grace", 0, network=network) as cell:
        old_leader, stale = cell.ready().nodes
        network.set_plugged(1, False)
        old_leader.process.kill()
        old_leader.wait()
        cell.start_node(0).wait_for_log("for node 1")
        network.set_plugged(1, True)
        assert "left over from an earlier run" in last_words(stale)
        cell.start_node(1)
        cell.ready().check_stream(CASES[0])


def frame(payload):
    return struct.pack("<I", len(payload)) + payload


def test_the_control_port_withstands_garbage_and_mute_connections():
    chance = random.Random(1)
    texts = [b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 100_000, frame(b""), frame(b"x" * 100_000)]
    texts += [frame(b"lockstep" + chance.randbytes(size)) for size in range(60)]

    def pester(port):
        for text in texts:
            connection = socket.create_connection(("127.0.0.1", port), PATIENCE)
            with connection, suppress(ConnectionError):
                connection.sendall(text)
                while connection.recv(4096):  # Until the leader hangs up.
                    pass

    with Cell("--tp", 2, nodes=2) as cell, ExitStack() as stack:
        cell.start_node(0).wait_for_log("for node 1")
        for _ in range(300):
            stack.enter_context(socket.create_connection(("127.0.0.1", cell.port)))
        pester(cell.port)
        client = cell.ready()
        with Load(client) as load:
            pester(cell.port)
            assert "taken" in last_words(cell.start_node(1))
            load.wait_for_replies()
        assert client.ok("/cluster")["incidents"] == []
        assert "LOCKSTEP_JOIN_TOKEN" not in client.nodes[0].log  # It listens on loopback.


def test_only_holders_of_the_token_may_join():
    token = {"LOCKSTEP_JOIN_TOKEN": "open sesame"}
    with lan(2) as network, Cell("--tp", 2, network=network) as cell:
        leader = cell.start_node(0, env=token)
        for wrong in ({}, {"LOCKSTEP_JOIN_TOKEN": "open barley"}):
            # Its flags conflict too, which would stop the cell if it were listened to.
            assert "JOIN_TOKEN" in last_words(cell.start_node(1, "--tp", 4, env=wrong))
        cell.start_node(1, env=token)
        cell.ready().check_stream(CASES[0])
        assert "sesame" not in leader.log and "anyone who can reach" not in leader.log


def test_a_holder_of_the_token_follows_no_leader_without_it():
    with Cell("--tp", 2, nodes=2) as cell:
        cell.start_node(0)
        assert "does not hold" in last_words(cell.start_node(1, env={"LOCKSTEP_JOIN_TOKEN": "x"}))


def test_a_small_dev_shm_refuses_gpus_and_does_not_matter_to_cpus(tmp_path):
    root = shutil.copytree(MACHINES / "gb200", tmp_path / "root")
    (root / "dev/shm").symlink_to("/dev/shm")
    prefix = with_mount("-t", "tmpfs", "-o", "size=512k", "none", "/dev/shm")
    with lan(1) as network:
        with Cell("--tp", 2, "--system-root", root, network=network) as cell:
            cause = last_words(cell.start_node(0, prefix=prefix))
            assert "512" in cause and "1 GiB" in cause and "--shm-size" in cause
        with Cell("--tp", 2, network=network) as cell:
            cell.start_node(0, prefix=prefix)
            cell.ready().check_stream(CASES[-1])


def test_the_limit_on_locked_memory_is_raised_and_a_low_one_is_named(tmp_path):
    port = tmp_path / "sys/class/infiniband/mlx5_0/ports/1"
    port.mkdir(parents=True)
    (port / "state").write_text("4: ACTIVE\n")
    (port / "link_layer").write_text("InfiniBand\n")
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/limits").symlink_to("/proc/self/limits")
    with Cell("--tp", 2, "--system-root", tmp_path, nodes=2) as cell:
        follower = cell.start_node(1, prefix=["prlimit", "--memlock=4096:65536"])
        limits = Path(f"/proc/{cell.ready().pids()[1]}/limits").read_text()
        assert re.search(r"Max locked memory +65536 +65536", limits)
        assert re.search(r"may lock 64\S* KiB.*--ulimit memlock=-1", follower.log)


@pytest.mark.parametrize("node", [0, 1])
def test_a_check_that_fails_on_one_node_stops_all(node):
    with Cell("--tp", 2, "--system-root", MACHINES / "gb200", nodes=2) as cell:
        cell.start_node(node, "--system-root", MACHINES / "gb200_without_imex")
        assert re.search(f"node {node} .* cannot start: .*no usable IMEX channel", refusal(cell))
