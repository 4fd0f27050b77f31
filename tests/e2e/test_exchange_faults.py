"""The faults that strike a cell while it serves, under each form of expert exchange.

Two stages of two lanes, each stage on a node of its own, since peer memory ends at a node.
"""

import http.client
import json
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from campaign import run_faults
from cell import PATIENCE
from exchanges import FLAGS, exchange_in, layout_flags
from faults import CASES, Cell, Load, common_cause, send, wait_until_gone
from pairs import pair
from reference import check_reply, request_for

DISPATCH, COMBINE = "layers.2.moe.dispatch", "layers.2.moe.combine"


@pytest.fixture(params=FLAGS)
def exchange(request):
    return request.param


def two_nodes(exchange, *flags):
    return Cell(*layout_flags(exchange, 2), "--pp", 2, *flags, nodes=2)


def test_each_fault_in_the_exchange_is_named_and_the_stream_goes_on(exchange):
    faults = [
        (f"crash,rank=3,op={COMBINE}", "rank_crashed", [3]),
        (f"device,rank=2,op={DISPATCH}", "rank_crashed", [2]),
        (f"freeze,rank=3,op={DISPATCH}", "rank_stalled", [3]),
        (f"hang,rank=2,op={COMBINE}", "rank_stalled", [2]),
        (f"drop,rank=2,peer=3,op={DISPATCH}", "link_stalled", [2, 3]),
        (f"drop,rank=3,peer=2,op={COMBINE}", "link_stalled", [2, 3]),
    ]
    flags = ["--stall-timeout", 1.5, "--stall-grace", 0]
    for epoch, (fault, *_) in enumerate(faults, 1):
        flags += ["--inject-fault", f"{fault},step=5,epoch={epoch}"]
    # Four tokens between any two faults, or the request itself would be blamed.
    request = {"input_ids": CASES[2]["prompt"]}
    request["sampling_params"] = {"temperature": 0, "max_new_tokens": 60, "ignore_eos": True}
    with two_nodes(exchange, *flags) as cell:
        client = cell.ready()
        assert exchange_in(cell.nodes[0].log) == exchange
        interrupted = client.ok("/generate", request)["output_ids"]
        incidents = client.ok("/cluster")["incidents"]
        assert interrupted == client.ok("/generate", request)["output_ids"]
        assert interrupted[: len(CASES[2]["tokens"])] == CASES[2]["tokens"]
        assert [(one["kind"], one["ranks"], one["op"]) for one in incidents] == [
            (kind, ranks, fault.partition("op=")[2]) for fault, kind, ranks in faults
        ]
        everyone = [node.process.pid for node in client.nodes] + client.pids()
        send(everyone[:1], signal.SIGKILL)
        wait_until_gone(everyone)


def test_kills_freezes_and_cuts_across_three_hosts(exchange):
    layout = " ".join(map(str, [*layout_flags(exchange, 2), "--pp", 3]))
    outcomes, replies = run_faults(layout, count=5, seed=1)
    assert len({outcome.name for outcome in outcomes}) == 5 and replies > 0


@pytest.mark.parametrize("fault", ["skip", "resize"])
def test_a_rank_that_falls_out_of_step_is_refused_before_loading(exchange, fault):
    flags = [
        *layout_flags(exchange, 4),
        "--inject-fault",
        f"{fault},rank=1,op=layers.1.moe.combine",
    ]
    with Cell(*flags) as cell:
        assert "rank 1 on" in (cause := common_cause(cell.start()))
        assert "fell out of step with the group for expert exchange" in cause


def test_cache_pressure_aborts_and_a_pause_change_no_answer(exchange):
    cases = [case for case in CASES if len(case["prompt"]) <= 96]
    flags = ["--max-total-tokens", 160, "--page-size", 4, "--chunked-prefill-size", 32]
    flags += ["--enable-hierarchical-cache", "--poison-freed-pages"]
    with two_nodes(exchange, *flags, "--schedule-conservativeness", 0) as cell:
        client = cell.ready()

        def ask(seed):
            chance = random.Random(seed)
            case = chance.choice(cases)
            body = request_for(case) | {"cache_salt": str(chance.randrange(3))}
            if seed % 4 == 0:
                with closing(
                    http.client.HTTPConnection("127.0.0.1", client.port, PATIENCE)
                ) as link:
                    link.request("POST", "/generate", json.dumps(body))
                    time.sleep(chance.random() / 10)
            elif seed % 4 == 1:
                check_reply(case, client.ok("/generate", body))
            else:  # A prompt that is not scored may come from the cache.
                reply = client.ok("/generate", body | {"logprob_start_len": -1})
                assert reply["output_ids"] == case["tokens"]

        with Load(client, clients=2, cases=cases), ThreadPoolExecutor(24) as pool:
            asked = [pool.submit(ask, seed) for seed in range(96)]
            asked[10].result()
            everyone = [node.process.pid for node in client.nodes] + client.pids()
            send(everyone, signal.SIGSTOP)
            time.sleep(4)  # Longer than the stall timeout.
            send(everyone, signal.SIGCONT)
            for one in asked:
                one.result()
        cluster = client.settled_cluster()
    assert (cluster["load"]["used_tokens"], cluster["incidents"]) == (0, [])
    for counter in ("retractions", "reused_tokens", "evicted_tokens", "reloaded_tokens"):
        assert cluster["load"][counter] > 0, counter


def test_a_rank_that_fails_in_mid_transfer_loses_no_request(exchange):
    flags = layout_flags(exchange, 2)
    fault = ["--inject-fault", "crash,rank=1,op=transfer,step=2"]
    with pair(flags, [*flags, *fault]) as cells:
        assert exchange_in(cells.decode.nodes[0].log) == exchange
        cells.check_together(CASES)
        [incident] = cells.decode.once("ready", epoch=2)["incidents"]
        assert incident["ranks"] == [1]
        cells.check_transfers_work()
