"""The served answers are transformers', however requests are batched and ranks laid out."""

import random

import openai
import pytest
from cell import eventually, serving
from reference import EXACT, FOLDER, cases_of, check_alone, check_together

FAMILIES = sorted(path.parent.name for path in FOLDER.glob("*/config.json"))
DEEPSEEK_V2 = ["deepseek_v2_lite", "deepseek_v2"]


@pytest.mark.parametrize("ranks", [1, 3])
def test_smollm2_answers_the_openai_client_as_transformers_does(small_model, ranks):
    with (
        serving(small_model, "--dtype", "float32", "--tp", ranks) as server,
        openai.OpenAI(base_url=server.url + "/v1", api_key="none") as client,
    ):
        for case in cases_of("smollm2"):
            chat = {
                "model": client.models.list().data[0].id,
                "messages": case["messages"],
                "temperature": 0,
                "max_tokens": len(case["tokens"]),
            }
            choice = client.chat.completions.create(
                **chat, logprobs=True, extra_body={"return_token_ids": True}
            ).choices[0]
            assert choice.prompt_token_ids == case["prompt"]
            assert choice.token_ids == case["tokens"]
            assert choice.message.content == case["text"]
            logprobs = [entry.logprob for entry in choice.logprobs.content]
            assert logprobs == pytest.approx(case["logprobs"], abs=2e-3)

        with client.chat.completions.create(**chat, stream=True) as stream:
            assert "".join(part.choices[0].delta.content or "" for part in stream) == case["text"]


@pytest.mark.parametrize("name", FAMILIES)
def test_alone_and_in_a_crowd(name):
    with serving(FOLDER / name, *EXACT) as server:
        check_alone(server, cases_of(name))
        check_together(server, cases_of(name) * 10)


@pytest.mark.parametrize("name", DEEPSEEK_V2)
@pytest.mark.parametrize("chunk", [1, 7, 16])
def test_chunked(name, chunk):
    cases = cases_of(name)
    with serving(FOLDER / name, *EXACT, "--chunked-prefill-size", chunk) as server:
        check_alone(server, cases[-1:])
        least_steps = len(cases[-1]["prompt"]) // chunk + len(cases[-1]["tokens"]) - 1
        assert server.settled_cluster()["ranks"][0]["step"] >= least_steps
        check_together(server, cases)


@pytest.mark.parametrize("name", DEEPSEEK_V2)
@pytest.mark.parametrize("ranks", [1, 2])
def test_retracted(name, ranks):
    flags = ["--tp", ranks, "--max-total-tokens", 176, "--page-size", 4]
    with serving(FOLDER / name, *EXACT, *flags) as server:

        def retracts():
            replies = check_together(server, cases_of(name)[:5] * 4 + cases_of(name))
            return any(reply["meta_info"]["total_retractions"] for reply in replies)

        # On a busy machine they may reach the scheduler so far apart that all fit.
        eventually(retracts, "a retraction")
        assert server.settled_cluster()["load"]["used_tokens"] == 0


def sweep(count):
    """Distinct layouts of up to 12 ranks, as (tp, dp, ep, pp, nodes)."""

    def divisor_of(number):
        return rng.choice([n for n in range(1, number + 1) if number % n == 0])

    rng = random.Random(1)
    layouts = set()
    while len(layouts) < count:
        tp, pp = rng.choice([1, 2, 3, 4, 6, 8]), rng.choice([1, 1, 2, 3])
        layout = (tp, divisor_of(tp), divisor_of(tp), pp, divisor_of(tp * pp))
        if 1 < tp * pp <= 12 and layout[-1] <= 4:
            layouts.add(layout)
    return sorted(layouts)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    "layout", sweep(30), ids="tp{0[0]}-dp{0[1]}-ep{0[2]}-pp{0[3]}-n{0[4]}".format
)
def test_layouts(name, layout):
    tp, dp, ep, pp, nodes = layout
    flags = ["--tp", tp, "--dp", dp, "--enable-dp-attention", "--ep", ep, "--pp", pp]
    flags += ["--chunked-prefill-size", 40 * dp]
    with serving(FOLDER / name, *EXACT, *flags, nodes=nodes) as server:
        check_together(server, cases_of(name))
