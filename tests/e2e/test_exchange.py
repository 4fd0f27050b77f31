"""Loads under which other engines' ranks fall out of step, with each form of expert exchange."""

import itertools
import json
from contextlib import contextmanager

import exchanges
import pytest
from cell import run, serving
from reference import EXACT, FOLDER, cases_of, check_alone, check_reply, check_together, request_for

MODEL = "deepseek_v3"
CHUNK = 8


@pytest.fixture(scope="module", params=exchanges.FLAGS)
def exchange(request):
    return request.param


def layout_flags(exchange, lanes, width=1):
    return [*exchanges.layout_flags(exchange, lanes, width), *EXACT]


@contextmanager
def serving_lanes(model, exchange, lanes, width=1, flags=(), env=None):
    """Also checks that the cell ends as it should: idle, sound, and with every page free."""
    flags = [*layout_flags(exchange, lanes, width), "--chunked-prefill-size", CHUNK * lanes, *flags]
    with serving(model, *flags, env=env) as server:
        # With one lane every rank has every token, and nothing is left to send.
        alone = lanes == 1 and exchange == "device-initiated"
        assert exchanges.exchange_in(server.nodes[0].log) == ("counted" if alone else exchange)
        yield server
        cluster = server.settled_cluster()
        assert (cluster["state"], cluster["incidents"]) == ("ready", [])
        assert cluster["load"]["used_tokens"] == 0
        assert len({rank["step"] for rank in cluster["ranks"]}) == 1


@pytest.fixture(scope="module")
def four_lanes(exchange):
    with serving_lanes(FOLDER / MODEL, exchange, 4) as server:
        yield server


def cut(case, prompt_length, new_tokens):
    """The same sequence, with some of its greedy continuation moved into the prompt."""
    moved = prompt_length - len(case["prompt"])
    return {
        "prompt": case["prompt"] + case["tokens"][:moved],
        "prompt_logprobs": case["prompt_logprobs"] + case["logprobs"][:moved],
    } | {key: case[key][moved:][:new_tokens] for key in ("tokens", "logprobs", "top_logprobs")}


def test_idle_lanes_run_every_step(four_lanes):
    def steps():
        return {rank["step"] for rank in four_lanes.settled_cluster()["ranks"]}

    cases = cases_of(MODEL)
    (before,) = steps()
    check_alone(four_lanes, cases[3:4])
    (after,) = steps()
    assert after >= before + len(cases[3]["tokens"])

    check_together(four_lanes, [cut(cases[i % 3], 8, 1 + i * 5 % 13) for i in range(11)])
    assert len(steps()) == 1
    check_alone(four_lanes, cases[:1])


def test_uneven_batches(four_lanes):
    """Requests go to the emptiest lane, so each of these has its own, and the rest get none."""
    cases = cases_of(MODEL)[:3]
    lengths = (1, CHUNK - 1, CHUNK, CHUNK + 1)
    mixes = [mix for count in (1, 2, 3) for mix in itertools.product(lengths, repeat=count)]
    for mix in [*mixes, (1, CHUNK, 2 * CHUNK + 1), (2 * CHUNK + 1, 1, CHUNK, CHUNK + 1)]:
        batch = [cut(cases[lane % 3 if size > 1 else 0], size, 1) for lane, size in enumerate(mix)]
        check_together(four_lanes, batch)


@pytest.mark.parametrize("skew", ["skewed_once", "skewed_always"])
@pytest.mark.parametrize("lanes", [4, 1])
def test_every_token_goes_to_one_rank(tmp_path, exchange, skew, lanes):
    cases = exchanges.skewed_copy(tmp_path / "model", skew)

    # With so few slots, the steps of long prompts nearly fill the buffers of the exchange.
    flags = ["--max-running-requests", 2 * lanes]
    with serving_lanes(tmp_path / "model", exchange, lanes, 4 // lanes, flags) as server:
        check_alone(server, cases[:1])  # Fewer tokens than ranks.
        check_together(server, cases[::-1] + cases[-2:] * 2)


def test_one_lanes_features_leave_the_others_alone(four_lanes):
    cases = cases_of(MODEL)[:3]
    special = request_for(cases[2])
    special["top_logprobs_num"] = 20
    special["sampling_params"] |= {
        "temperature": 0.9,
        "top_p": 0.9,
        "sampling_seed": 5,
        "frequency_penalty": 0.5,
        "logit_bias": {str(token): -100 for token in range(100)},
    }
    with serving(FOLDER / MODEL, *EXACT) as lone_rank:
        expected = lone_rank.ok("/generate", special)["output_ids"]
    assert min(expected) >= 100

    requests = [special, *map(request_for, cases)]
    replies = four_lanes.ok("/generate", {key: [one[key] for one in requests] for key in special})
    assert replies[0]["output_ids"] == expected
    for case, reply in zip(cases, replies[1:], strict=True):
        check_reply(case, reply)


def test_a_tie_between_two_ranks_logits_is_settled_once(tmp_path, exchange):
    case = cases_of(MODEL)[2]
    token = min(case["tokens"])
    twin = max(set(range(250)) - set(case["tokens"]))
    assert token < 128 <= twin  # The shards of the vocabulary.
    with exchanges.editing_copy(tmp_path / "model") as bytes_of:
        head = bytes_of("lm_head.weight")
        size = len(head) // 250
        head[twin * size :][:size] = head[token * size :][:size]

    with serving_lanes(tmp_path / "model", exchange, 2, 2) as server:
        reply = server.ok("/generate", request_for(case))
    assert reply["output_ids"] == case["tokens"]
    first, second = reply["meta_info"]["output_top_logprobs"][case["tokens"].index(token)][:2]
    assert (first[0], {first[1], second[1]}) == (second[0], {token, twin})


def plan_of(*flags, env=None):
    words = ["plan", "--json", "--model-path", FOLDER / MODEL, "--device", "cpu", *flags]
    return json.loads(run(*words, env=env).stdout)["cells"][0]


DEEPEP = "--enable-dp-attention --moe-a2a-backend deepep"
VLLM = "--dialect vllm -dp 2 -tp 2 -ep --all2all-backend"


@pytest.mark.parametrize(
    ("flags", "exchange_name", "graphs", "all_reduce", "rows", "note"),
    [
        (f"--tp 8 --dp 8 {DEEPEP}", "all_to_all", True, False, 256, "with bfloat16 dispatch"),
        (f"--tp 4 --dp 2 {DEEPEP} --pp 2 --nnodes 2", "all_to_all", True, True, 128, "256 tokens"),
        (f"--tp 4 --dp 4 {DEEPEP} --disable-cuda-graph", "all_to_all", False, False, 256, ""),
        (f"--tp 4 --dp 2 {DEEPEP} --nnodes 2", "all_to_all", True, True, 128, "once to each node"),
        (f"--tp 6 --dp 6 {DEEPEP} --pp 2 --nnodes 3", "gather", True, False, 0, "a stage spans"),
        (f"--tp 12 --dp 12 {DEEPEP}", "gather", True, False, 0, "more than 8 ranks"),
        (f"--tp 4 {DEEPEP}", "gather", True, True, 0, "with one lane"),
        (f"--tp 4 --dp 4 {DEEPEP} --deepep-mode normal", "all_to_all", False, False, 0, ""),
        (f"{VLLM} pplx --disable-custom-all-reduce", "all_to_all", True, False, 128, "is given"),
        (f"{VLLM} deepep_low_latency", "all_to_all", True, True, 128, "is device-initiated"),
        ("--tp 4 --nnodes 2", "gather", True, False, 0, "a lane spans nodes"),
        (f"--tp 4 --dp 2 {DEEPEP} --device cpu", "all_to_all", False, False, 32, "float32"),
    ],
)
def test_what_goes_through_peer_memory(flags, exchange_name, graphs, all_reduce, rows, note):
    plan = plan_of("--device", "cuda", *flags.split())
    layout, paths = plan["layout"], plan["peer_paths"]
    assert plan["verified"]
    assert (layout["exchange"], bool(layout["graph_buckets"])) == (exchange_name, graphs)
    assert (paths["all_reduce"], paths["exchange_rows"]) == (all_reduce, rows)
    assert note in " ".join(paths["notes"])
    assert (plan["ranks"][-1]["inbox_bytes"] > 0) == (all_reduce or rows > 0)


def test_plan_counts_the_inboxes(model_files):
    flags = f"--model-path {model_files}/DeepSeek-V3 --device cuda --gpu h200 --tp 8 --dp 8"
    direct, counted = (
        plan_of(*f"{flags} {DEEPEP} --deepep-mode {mode}".split()) for mode in ("auto", "normal")
    )
    assert direct["peer_paths"]["fp8_dispatch"]
    ours, theirs = direct["ranks"][0], counted["ranks"][0]
    assert ours["inbox_bytes"] == pytest.approx(2 * 8 * 256 * 7168 * 2, rel=0.01)
    others = theirs["total_bytes"] - theirs["kv_bytes"]
    assert ours["total_bytes"] - ours["kv_bytes"] > others + ours["inbox_bytes"]


def test_plan_prints_each_pass_that_will_run():
    flags = ["--device", "cuda", "--tp", 4, "--dp", 2, *DEEPEP.split()]
    passes = plan_of(*flags)["ranks"][0]["passes"]
    assert [one["exchange"] for one in passes] == ["counted", "counted", "device-initiated"]
    assert passes[-1]["max_tokens"] == 256
    text = run("plan", "--model-path", FOLDER / MODEL, *flags).stdout
    assert all(one["ops"] in text for one in passes)
    decode = passes[-1]["ops"].partition("  layers 1-3\n")[2]
    assert [line.split()[0] for line in decode.splitlines() if line.startswith("    moe.")] == [
        *("moe.norm", "moe.route", "moe.dispatch:", "moe.shared", "moe.dispatch:", "moe.experts"),
        *("moe.combine:", "moe.reduce:"),
    ]
    assert "device-initiated dispatch of tokens x 40 bfloat16" in decode
    assert "capacity 128" in decode and "through peer memory" in decode
    assert "moe.pack" in passes[0]["ops"] and "peer memory" not in passes[0]["ops"]


@pytest.fixture(scope="module")
def memory_bytes():
    """What --mem-fraction-static is a fraction of. A container may have less than `plan` sees."""
    plan = plan_of(*EXACT)
    fraction = 2**25 / plan["device"]["bytes"]
    with serving(FOLDER / MODEL, *EXACT, "--mem-fraction-static", f"{fraction:.15f}") as server:
        tokens = server.ok("/get_server_info")["max_total_num_tokens"]
    rank = plan["ranks"][0]
    return (rank["weight_bytes"] + tokens * rank["kv_bytes_per_token"]) / fraction


@pytest.mark.parametrize("partition", ["3,1", "1,3"])
def test_stages_with_unequal_memory_share_the_smallest_pool(exchange, memory_bytes, partition):
    env = {"SGLANG_PP_LAYER_PARTITION": partition}
    flags = ["--pp", 2, "--page-size", 4]
    ranks = plan_of(*layout_flags(exchange, 2), *flags, env=env)["ranks"]
    tokens = 180
    needs = [rank["weight_bytes"] + (tokens + 2) * rank["kv_bytes_per_token"] for rank in ranks]
    assert max(needs) > 1.5 * min(needs)

    flags += ["--mem-fraction-static", f"{max(needs) * len(ranks) / memory_bytes:.15f}"]
    with serving_lanes(FOLDER / MODEL, exchange, 2, flags=flags, env=env) as server:
        assert server.ok("/get_server_info")["max_total_num_tokens"] == pytest.approx(tokens, abs=8)
        cases = cases_of(MODEL)
        replies = check_together(server, cases[:5] * 5 + cases)
        assert sum(reply["meta_info"]["total_retractions"] for reply in replies) > 0


def test_160_experts_on_64_ranks():
    """No checkpoint that large is stored, so dummy weights on one rank are the reference."""
    overrides = {"n_routed_experts": 160, "n_group": 8, "topk_group": 3, "num_hidden_layers": 2}
    model = ["--load-format", "dummy", "--json-model-override-args", json.dumps(overrides)]
    prompts = [case["prompt"] for case in cases_of(MODEL)[1:6]]
    request = {
        "input_ids": prompts,
        "sampling_params": {"temperature": 0, "max_new_tokens": 1},
        "return_logprob": True,
        "logprob_start_len": 0,
    }

    def logprobs(*flags):
        with serving(FOLDER / "deepseek_v2", *model, *flags) as server:
            infos = [reply["meta_info"] for reply in server.ok("/generate", request)]
        return [entry[0] for info in infos for entry in info["input_token_logprobs"][1:]]

    assert logprobs(*layout_flags("counted", 32, 2)) == pytest.approx(logprobs(*EXACT), abs=1e-4)
