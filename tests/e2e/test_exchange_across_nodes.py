"""The expert exchange in two hops: along a rail, and then within each node."""

import json
import random
import statistics

import pytest
from cell import run, serving
from exchanges import exchange_in, layout_flags, skewed_copy
from faults import CASES, Cell
from reference import EXACT, FOLDER, cases_of, check_alone, check_together

ROUTED = ("counted", "device-initiated")
TWO_HOPS = "a token goes once to each node"


@pytest.mark.parametrize("exchange", ROUTED)
@pytest.mark.parametrize(
    ("model", "nodes", "lanes", "width", "more"),
    [
        ("deepseek_v3", 3, 6, 1, []),  # The nodes have 6, 6 and 4 experts.
        ("deepseek_v3", 2, 2, 2, []),  # A lane fills its node.
        ("deepseek_v2", 4, 2, 2, []),  # A lane spans nodes of one rank each.
        ("deepseek_v3_fp8", 3, 6, 1, []),  # The last node has no expert.
        ("granitemoe", 4, 4, 1, ["--pp", 2]),
    ],
)
def test_it_gives_the_references_tokens(exchange, model, nodes, lanes, width, more):
    flags = [*layout_flags(exchange, lanes, width), *EXACT, *more]
    flags += ["--chunked-prefill-size", 24 * lanes, "--max-running-requests", 4 * lanes]
    with serving(FOLDER / model, *flags, nodes=nodes) as server:
        assert exchange_in(server.nodes[0].log) == exchange
        assert TWO_HOPS in server.nodes[0].log
        cases = cases_of(model)
        check_alone(server, cases[:1])
        check_together(server, cases)


@pytest.mark.parametrize("exchange", ROUTED)
def test_every_token_goes_to_one_node(tmp_path, exchange):
    cases = skewed_copy(tmp_path / "model", "skewed_always")
    flags = [*layout_flags(exchange, 8), *EXACT, "--max-running-requests", 16]
    with serving(tmp_path / "model", *flags, "--chunked-prefill-size", 64, nodes=2) as server:
        check_together(server, cases * 4)


@pytest.mark.parametrize("exchange", ROUTED)
def test_a_fault_in_either_hop_is_named_and_the_stream_goes_on(exchange):
    faults = [
        ("crash,rank=3", "layers.2.moe.node.dispatch", "rank_crashed", [3]),
        ("freeze,rank=2", "layers.2.moe.combine", "rank_stalled", [2]),
        ("drop,rank=1,peer=3", "layers.2.moe.dispatch", "link_stalled", [1, 3]),
        ("drop,rank=2,peer=3", "layers.2.moe.node.dispatch", "link_stalled", [2, 3]),
    ]
    flags = [*layout_flags(exchange, 4), "--stall-timeout", 1.5, "--stall-grace", 0]
    for epoch, (fault, op, *_) in enumerate(faults, 1):
        flags += ["--inject-fault", f"{fault},op={op},step=5,epoch={epoch}"]
    request = {"input_ids": CASES[2]["prompt"]}
    request["sampling_params"] = {"temperature": 0, "max_new_tokens": len(CASES[2]["tokens"])}
    with Cell(*flags, nodes=2) as cell:
        client = cell.ready()
        assert client.ok("/generate", request)["output_ids"] == CASES[2]["tokens"]
        incidents = client.ok("/cluster")["incidents"]
    assert [(one["op"], one["kind"], one["ranks"]) for one in incidents] == [
        tuple(fault[1:]) for fault in faults
    ]


@pytest.mark.parametrize(
    ("model", "lanes", "width", "more"),
    [
        ("deepseek_v32", 4, 1, ["--enable-eplb", "--eplb-rebalance-num-iterations", 9]),
        ("deepseek_v3", 2, 3, []),
        ("qwen3_moe", 2, 1, ["--pp", 2]),
    ],
)
def test_two_micro_batches_give_the_references_tokens(model, lanes, width, more):
    flags = [*layout_flags("device-initiated", lanes, width), *EXACT, *more]
    flags += ["--enable-two-batch-overlap"]
    with serving(FOLDER / model, *flags, nodes=4 if "--pp" in more else 2) as server:
        assert "2 tokens a lane or more run as two micro-batches" in server.nodes[0].log
        cases = cases_of(model)
        check_together(server, cases * 3 + cases[:1])  # The lanes have unequal rows.


def test_a_fault_among_micro_batches_is_named():
    fault = "drop,rank=1,peer=3,op=layers.2.moe.combine,step=8"
    flags = [*layout_flags("device-initiated", 4), "--enable-two-batch-overlap"]
    flags += ["--stall-timeout", 1.5, "--stall-grace", 0, "--inject-fault", fault]
    with Cell(*flags, nodes=2) as cell:
        client = cell.ready()
        check_together(client, CASES[:4] * 4)
        [incident] = client.ok("/cluster")["incidents"]
    assert (incident["kind"], incident["ranks"]) == ("link_stalled", [1, 3])


@pytest.mark.parametrize(
    ("flags", "tokens"),
    [
        ("--nnodes 2", 128),
        ("--nnodes 2 --dbo-decode-token-threshold 32", 128),
        ("--nnodes 2 --dbo-decode-token-threshold 200", 200),
        ("--nnodes 2 --max-num-seqs 64", 0),
        ("--nnodes 1", 0),
    ],
)
def test_gpus_overlap_only_large_steps_between_nodes(flags, tokens):
    flags += " --dialect vllm -dp 4 -ep --all2all-backend deepep_low_latency --enable-dbo"
    result = run("plan", FOLDER / "deepseek_v3", "--json", *flags.split())
    [plan] = json.loads(result.stdout)["cells"]
    assert plan["verified"] and plan["layout"]["overlap_tokens"] == tokens
    ops = plan["ranks"][0]["passes"][-1]["ops"]
    assert ("moe.experts [second half]" in ops) == (tokens > 0)


def nodes_of_a_token(nodes):
    """The mean count of nodes that V3's router sends a token to, if all experts are alike."""
    rng = random.Random(0)
    counts = []
    for _ in range(500):
        groups = [sorted((rng.random() for _ in range(32)), reverse=True) for _ in range(8)]
        kept = sorted(range(8), key=lambda group: -sum(groups[group][:2]))[:4]
        best = sorted(((score, group) for group in kept for score in groups[group]), reverse=True)
        counts.append(len({group * nodes // 8 for _, group in best[:8]}))
    return statistics.mean(counts)


@pytest.mark.parametrize("ranks", [16, 32])
def test_only_what_routing_needs_crosses_the_network(ranks):
    hidden, nodes = 512, ranks // 8
    v3_router = {"n_routed_experts": 256, "n_group": 8, "topk_group": 4, "num_experts_per_tok": 8}
    overrides = v3_router | {"hidden_size": hidden, "num_hidden_layers": 2}
    flags = [*layout_flags("device-initiated", ranks), *EXACT, "--load-format", "dummy"]
    flags += ["--json-model-override-args", json.dumps(overrides), "--disable-radix-cache"]
    flags += ["--max-running-requests", 4 * ranks]
    # A token's row goes to each other node that it needs, and one row comes back.
    needed = nodes_of_a_token(nodes) * (nodes - 1) / nodes * 2 * hidden * 4
    rng = random.Random(1)

    with serving(FOLDER / "deepseek_v3", *flags, nodes=nodes) as server:

        def sent():
            return sum(rank["network_bytes"] for rank in server.settled_cluster()["ranks"])

        # Prompts take the counted exchange, and steps of a few tokens the device-initiated one.
        for name, prompt, output in (("prefill", 40, 1), ("decode", 1, 8)):
            prompts = [[rng.randrange(2, 250) for _ in range(prompt)] for _ in range(2 * ranks)]
            sampling = {"max_new_tokens": output, "ignore_eos": True, "sampling_seed": 1}
            before = sent()
            server.ok("/generate", {"input_ids": prompts, "sampling_params": sampling})
            ratio = (sent() - before) / (len(prompts) * (prompt + output - 1) * needed)
            print(f"EP{ranks} {name}: {ratio:.3f} times what routing needs")
            assert 0.85 < ratio < 1.15
