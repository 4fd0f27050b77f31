"""A decode cell with KV from a prefill cell gives transformers' answers, whatever fails."""

import http.client
import json
import re
import select
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import pytest
from cell import PATIENCE, eventually, free_port, run
from faults import CASES, Cell, last_words, send
from namespaces import lan
from pairs import PATIENT, SHORT, Pair, PrefillCell, decode_cell, decode_flags_for, pair
from reference import FOLDER, cases_of, check_reply, request_for

LONG = max(CASES, key=lambda case: len(case["prompt"]))
TIMEOUT = ("--transfer-timeout", 2)


@pytest.mark.parametrize(
    ("name", "prefill", "decode"),
    [
        ("deepseek_v3", "--tp 1", "--tp 1"),
        ("deepseek_v3", "--tp 2 --pp 2", "--tp 4 --dp 2 --enable-dp-attention --ep 4"),
        ("deepseek_v32", "--tp 2 --dp 2 --enable-dp-attention", "--tp 2 --pp 2"),
        ("deepseek_v2", "--tp 8", "--pp 2"),  # Some ranks have no heads.
        ("deepseek_v2", "--pp 2", "--tp 8"),
        ("llama", "--tp 1", "--tp 4"),
        ("llama", "--tp 3", "--tp 2 --pp 2"),
        ("qwen3", "--tp 4 --host 0.0.0.0", "--tp 1"),
    ],
)
def test_the_two_layouts_may_differ(name, prefill, decode):
    cases = cases_of(name)
    with pair(prefill.split(), decode.split(), (*PATIENT, "--model-path", FOLDER / name)) as cells:
        cells.check_together(cases)
        for side in (cells.prefill, cells.decode):
            load = cells.settled(side)
            assert load["transferred_tokens"] == sum(len(case["prompt"]) - 1 for case in cases)
            assert load["failed_transfers"] == 0
        # A prompt of one token has nothing to import.
        assert set(re.findall(r"#new-token: (\d+)", cells.decode.nodes[0].log)) <= {"1"}


def test_both_prefix_caches_shorten_a_transfer():
    with pair() as cells:
        assert cells.check(SHORT)["cached_tokens"] == 0
        assert cells.check(SHORT)["cached_tokens"] == 94  # The prefill cell computes one of its 95.
        assert cells.settled(cells.decode)["transferred_tokens"] == 95 + 15
        with closing(http.client.HTTPConnection("127.0.0.1", cells.decode.port)) as connection:
            connection.request("POST", "/flush_cache")
            assert connection.getresponse().status == 200
        assert cells.check(SHORT)["cached_tokens"] == 94
        assert cells.settled(cells.decode)["transferred_tokens"] == 95 + 15 + 95


def test_a_scored_prompt_and_one_that_the_prefill_cell_cannot_hold_are_computed_in_place():
    with pair(["--context-length", 100]) as cells:
        check_reply(SHORT, cells.decode.ok("/generate", request_for(SHORT) | cells.source))
        cells.check(LONG)
        load = cells.settled(cells.decode)
        assert (load["transferred_tokens"], load["failed_transfers"]) == (0, 1)
        assert "the prompt is too long" in cells.decode.nodes[0].log


def test_small_pools_with_a_host_tier_on_both_sides():
    small = (*PATIENT, "--max-total-tokens", 256, "--page-size", 4, "--enable-hierarchical-cache")
    decode = ["--tp", 2, "--pp", 2, "--schedule-conservativeness", 0]
    cases = [case for case in CASES if len(case["prompt"]) <= 96]
    with pair(["--tp", 2], decode, small) as cells:
        for _ in range(2):
            cells.check_together(cases * 2)
        load = cells.settled(cells.decode)
        assert load["failed_transfers"] == 0
        assert min(load["transferred_tokens"], load["evicted_tokens"], load["reloaded_tokens"]) > 0
        cells.settled(cells.prefill)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--page-size", 8], "--page-size is 8 on the prefill cell and 16 on the decode cell"),
        (["--kv-cache-dtype", "bf16"], "is bfloat16 on the prefill cell and float32 on the decode"),
        (["--model-path", FOLDER / "llama"], "llama on the prefill cell and deepseek_v3 on the"),
        (["--json-model-override-args", '{"rope_theta": 5}'], "digest of config.json"),
    ],
)
def test_another_model_or_format_is_refused_with_both_values(flags, cause):
    with pair(flags) as cells:
        status, error = cells.decode.request("/generate", cells.request(SHORT))
        assert status >= 500 and cause in error["message"]
        assert cause in cells.decode.nodes[0].log
        cells.decode.check_stream(SHORT)


def test_other_weights_are_refused(tmp_path):
    other = shutil.copytree(FOLDER / "deepseek_v3", tmp_path / "other")
    shard = max(other.glob("*.safetensors"))
    content = shard.read_bytes()
    shard.write_bytes(content[:-2] + bytes([content[-2] ^ 1]) + content[-1:])
    with pair(["--model-path", other]) as cells:
        error = cells.decode.request("/generate", cells.request(SHORT))[1]
        assert "the digest of the weights" in error["message"]


@pytest.mark.parametrize(
    ("ours", "theirs"), [("sesame", ""), ("", "sesame"), ("sesame", "barley"), ("sesame", "sesame")]
)
def test_kv_moves_only_between_holders_of_the_same_token(ours, theirs):
    with PrefillCell(*PATIENT) as prefill, decode_cell(prefill, *PATIENT) as decode:
        prefill.start_node(0, env={"LOCKSTEP_JOIN_TOKEN": ours})
        decode.start_node(0, env={"LOCKSTEP_JOIN_TOKEN": theirs})
        cells = Pair(prefill.ready(), decode.ready())
        status, reply = cells.decode.request("/generate", cells.request(SHORT))
        assert status == 200 if ours == theirs else "JOIN_TOKEN" in reply["message"]
        assert (cells.settled(cells.prefill)["transferred_tokens"] > 0) == (ours == theirs)


@pytest.mark.parametrize("side", ["prefill", "decode"])
@pytest.mark.parametrize("kind", ["crash", "freeze"])
def test_a_rank_that_fails_in_mid_transfer_loses_no_request(side, kind):
    flags = {"prefill": ["--tp", 2], "decode": ["--tp", 2]}
    flags[side] += ["--inject-fault", f"{kind},rank=1,op=transfer,step=3", "--stall-grace", 0]
    with pair(flags["prefill"], flags["decode"]) as cells:
        cells.check_together(CASES)
        [incident] = getattr(cells, side).once("ready", epoch=2)["incidents"]
        assert incident["ranks"] == [1]
        cells.check_transfers_work()


def test_a_decode_cell_whose_prefill_cell_fails_asks_the_next_that_it_knows():
    first = PrefillCell(*PATIENT, "--inject-fault", "crash,op=transfer", "--max-restarts", 0)
    with first, PrefillCell(*PATIENT) as second:
        both = ("--disaggregation-prefill-addrs", first.bootstrap_address, second.bootstrap_address)
        with Cell("--disaggregation-mode", "decode", *both, *PATIENT) as decode:
            second.start()
            decode.start()
            cells, spare = Pair(first.ready(), decode.ready()), second.ready()
            cells.check(SHORT)
            load = cells.settled(cells.decode)
            assert (load["failed_transfers"], load["transferred_tokens"]) == (1, 95)
            assert cells.settled(spare)["transferred_tokens"] == 95


def test_a_prefill_cell_is_killed_in_mid_transfer_and_returns_on_its_port():
    with PrefillCell(*PATIENT) as prefill, decode_cell(prefill, *PATIENT) as decode:
        held = prefill.start_node(0, "--inject-fault", "hang,op=transfer,step=2")
        cells = Pair(prefill.ready(), decode.ready())
        with ThreadPoolExecutor(1) as pool:
            replies = pool.submit(cells.check_together, CASES)
            held.wait_for_log("injecting the fault")
            held.process.kill()
            replies.result()
        assert cells.settled(cells.decode)["failed_transfers"] > 0
        cells.check(SHORT, salt="while it is away")
        prefill.start_node(0)
        cells.prefill = prefill.ready()
        cells.check_transfers_work()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_prefill_cell_frees_the_leases_of_a_decode_cell_that_is_lost(number):
    with pair(TIMEOUT, ["--inject-fault", "hang,op=transfer"]) as cells:
        lost = cells.decode.nodes[0]
        with closing(http.client.HTTPConnection("127.0.0.1", cells.decode.port)) as connection:
            connection.request("POST", "/generate", json.dumps(cells.request(LONG)))
            lost.wait_for_log("injecting the fault")
            send([lost.process.pid], number)
            cells.prefill.watch(lambda now: now["load"]["failed_transfers"] == 1, "the lease")
        lost.process.kill()
        cells.settled(cells.prefill)
        with Cell(*decode_flags_for(cells.address), *PATIENT) as another:
            cells.decode = another.ready()
            cells.check_transfers_work()


@pytest.mark.parametrize("side", ["prefill", "decode"])
def test_bytes_held_past_an_abort_and_past_every_timeout_corrupt_nothing(side):
    flags = {"prefill": [], "decode": ["--max-total-tokens", 128]}
    flags[side] += ["--inject-fault", "hang,op=transfer,seconds=4"]
    if side == "prefill":  # A decode rank that hangs watches no deadline meanwhile.
        flags["decode"] += TIMEOUT
    other = {"input_ids": list(range(5, 105)), "sampling_params": {"max_new_tokens": 1}}
    with pair(flags["prefill"], flags["decode"]) as cells:
        with closing(http.client.HTTPConnection("127.0.0.1", cells.decode.port)) as connection:
            connection.request("POST", "/generate", json.dumps(other | cells.source))
            getattr(cells, side).nodes[0].wait_for_log("injecting the fault")
        # It needs the same pages, and keeps its prefix in them until the bytes have been let go.
        alone = {"input_ids": SHORT["prompt"], "sampling_params": {"max_new_tokens": 1}}
        cells.decode.ok("/generate", alone)
        eventually(
            lambda: cells.check(SHORT) and cells.settled(cells.decode)["transferred_tokens"], "KV"
        )
        assert cells.check(SHORT)["cached_tokens"] == 94


@pytest.mark.parametrize("cut", ["everything", "one rank", "to prefill", "to decode"])
def test_a_pair_outlives_a_cut_link(cut):
    """Hosts 0 and 1 hold the prefill cell, and host 2 the decode cell."""
    with lan(3) as network, ExitStack() as stack:
        first, second, third = network.hosts
        flags = ["--tp", 2, "--host", "0.0.0.0", *TIMEOUT]
        prefill = stack.enter_context(PrefillCell(*flags, hosts=[first, second]))
        decode = stack.enter_context(decode_cell(prefill, *TIMEOUT, hosts=[third]))
        prefill.start()
        cells = Pair(prefill.ready(), decode.ready(), first.address)
        cells.check_transfers_work()
        failed = cells.settled(cells.decode)["failed_transfers"]
        ways = {"everything": [(0, 2), (1, 2), (2, 0), (2, 1)], "one rank": [(1, 2), (2, 1)]}
        ways |= {"to prefill": [(2, 0)], "to decode": [(0, 2)]}
        for reachable in (False, True):
            for sender, receiver in ways[cut]:
                network.set_way(sender, receiver, reachable)
            if not reachable:
                cells.check_together(CASES)
                assert cells.settled(cells.decode)["failed_transfers"] > failed
                cells.settled(cells.prefill)
        cells.check_transfers_work()
        if cut == "one rank":
            assert f"could not read from its rank 1 at {second.address}" in decode.nodes[0].log
        assert cells.decode.ok("/cluster")["incidents"] == []


@pytest.mark.parametrize(
    ("host", "reached"),
    [
        ("127.0.1.1", "127.0.1.1"),
        ("0.0.0.0", "127.0.1.1"),
        ("::1", "[::1]"),
        ("fd77::1", "[fd77::1]"),
        ("::", "[fd77::1]"),
    ],
)
def test_kv_moves_by_any_loopback_address_and_over_ipv6(host, reached):
    """Debian resolves a machine's own name to 127.0.1.1."""
    with lan(2, ipv6=True) as network, ExitStack() as stack:
        first, second = network.hosts
        prefill = stack.enter_context(PrefillCell(*PATIENT, hosts=[first]))
        prefill.bootstrap_address = reached + ":" + prefill.bootstrap_address.rpartition(":")[2]
        decode = decode_cell(prefill, *PATIENT, hosts=[second if "fd77" in reached else first])
        stack.enter_context(decode).start()
        prefill.start_node(0, "--host", host).wait_for_log("ready at")
        cells = Pair(prefill.client(), decode.ready(), reached)
        cells.check(SHORT)
        assert cells.settled(cells.decode)["transferred_tokens"] == len(SHORT["prompt"]) - 1


def forward_one_connection(listener, outward):
    with listener.accept()[0] as inward, suppress(OSError):
        other = {inward: outward, outward: inward}
        while ready := select.select(list(other), [], [], PATIENCE)[0]:
            for end in ready:
                if not (data := end.recv(1 << 16)):
                    return
                other[end].sendall(data)


def test_a_prefill_cell_may_be_behind_a_service_that_forwards_only_its_bootstrap_port():
    with lan(3) as network, ExitStack() as stack:
        pod, service, decoder = network.hosts
        listener, outward = (stack.enter_context(service.socket()) for _ in range(2))
        pool = stack.enter_context(ThreadPoolExecutor(1))
        prefill = stack.enter_context(PrefillCell("--host", "0.0.0.0", *PATIENT, hosts=[pod]))
        port = int(prefill.bootstrap_address.rpartition(":")[2])
        prefill.bootstrap_address = f"{service.address}:{port}"
        decode = stack.enter_context(decode_cell(prefill, *PATIENT, hosts=[decoder]))
        prefill.start()
        cells = Pair(prefill.ready(), decode.ready(), service.address)
        listener.bind((service.address, port))
        listener.listen()
        listener.settimeout(PATIENCE)
        outward.connect((pod.address, port))
        pool.submit(forward_one_connection, listener, outward)
        cells.check(SHORT)
        assert cells.settled(cells.decode)["transferred_tokens"] == len(SHORT["prompt"]) - 1


def test_a_draining_prefill_cell_finishes_its_transfers():
    with pair(["--inject-fault", "hang,op=transfer,seconds=1", "--drain-timeout", 1000]) as cells:
        leaving = cells.prefill.nodes[0]
        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(cells.check, LONG)
            leaving.wait_for_log("injecting the fault")
            assert leaving.stop() == 0
            reply.result()
        assert cells.settled(cells.decode)["transferred_tokens"] == len(LONG["prompt"]) - 1


def test_the_bootstrap_port_withstands_garbage_and_a_wrong_one_costs_nothing():
    with ExitStack() as stack:
        http_port, closed = free_port(), free_port()
        mute = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
        listed = [f"127.0.0.1:{wrong}" for wrong in (http_port, mute, closed)]
        decode_flags = [*TIMEOUT, "--disaggregation-prefill-addrs", *listed]
        cells = stack.enter_context(pair(["--port", http_port], decode_flags))
        port = cells.source["bootstrap_port"]
        for _ in range(300):
            stack.enter_context(socket.create_connection(("127.0.0.1", port)))
        for text in (b"GET / HTTP/1.1\r\n\r\n", b"\x08\0\0\0lockstep", bytes(100_000)):
            with socket.create_connection(("127.0.0.1", port)) as caller, suppress(OSError):
                caller.sendall(text)
        cells.check_transfers_work()
        for wrong in (http_port, mute, closed):
            cells.source["bootstrap_port"] = wrong
            cells.check(SHORT, salt=str(wrong))
        assert "--disaggregation-prefill-addrs" not in cells.decode.nodes[0].log


def test_flags_that_cannot_work_are_refused():
    with socket.create_server(("127.0.0.1", 0)) as holder, PrefillCell() as cell:
        taken = ["--disaggregation-bootstrap-port", holder.getsockname()[1]]
        assert "--disaggregation-bootstrap-port" in last_words(cell.start_node(0, *taken))
    with Cell("--inject-fault", "crash,op=transfer") as cell:
        assert "--disaggregation-mode" in last_words(cell.start_node(0))
    with PrefillCell("--disaggregation-ib-device", '{"1": "mlx5_1"}') as cell:
        assert "has no list for GPU 0" in last_words(cell.start_node(0))
    for lists, cause in [
        ('{"x": "mlx5_0"}', "whole number"),
        ('{"0": 1}', "text"),
        (",", "names no"),
    ]:
        assert cause in run("plan", FOLDER / "llama", "--disaggregation-ib-device", lists).stderr
    result = run("generate", FOLDER / "llama", "--disaggregation-mode", "decode")
    assert result.returncode == 2 and "lockstep serve" in result.stderr
