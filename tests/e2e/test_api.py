"""The HTTP routes, as the `openai` client, load generators and evaluation harnesses use them."""

import http.client
import json
from contextlib import closing, contextmanager

import openai
import pytest
from cell import PATIENCE, ROOT, eventually, serving
from reference import EXACT, FOLDER, TOLERANCE, cases_of

CHAT = cases_of("smollm2")[0]
TINY = cases_of("deepseek_v2_lite")
GREEDY = {"model": "smol", "temperature": 0}
ENDLESS = {"max_tokens": None, "ignore_eos": True}

# The client calls /v1/completions deprecated, and evaluation harnesses depend on it.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="module")
def client(chat_server):
    with openai.OpenAI(base_url=chat_server.url + "/v1", api_key="none", max_retries=0) as client:
        yield client


@contextmanager
def sent(server, path, body=None, headers=None):
    """A connection whose request is out. Bytes are sent as they are."""
    data = body if body is None or isinstance(body, bytes) else json.dumps(body)
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE)) as link:
        link.request("GET" if body is None else "POST", path, data, headers or {})
        yield link


def fetch(server, path, body=None, headers=None):
    with sent(server, path, body, headers) as link, link.getresponse() as reply:
        return reply.status, reply.read().decode()


def parse_events(text):
    """As strictly as load generators do: nothing but data lines, two line feeds apart."""
    *events, done, nothing = text.split("\n\n")
    assert (done, nothing) == ("data: [DONE]", "")
    assert all(event.startswith("data: ") for event in events)
    return [json.loads(event.removeprefix("data: ")) for event in events]


def streamed(server, path, body):
    status, text = fetch(server, path, body | {"stream": True})
    assert status == 200
    return parse_events(text)


def completed_ids(server, **fields):
    body = {"prompt": TINY[3]["prompt"], "max_tokens": 20} | fields
    return [choice["token_ids"] for choice in server.ok("/v1/completions", body)["choices"]]


def metrics(server):
    lines = fetch(server, "/metrics")[1].splitlines()
    samples = [line.rsplit(" ", 1) for line in lines if not line.startswith("#")]
    return {name.partition("{")[0]: float(value) for name, value in samples}


def test_chat_logprobs_and_usage(client):
    reply = client.chat.completions.create(
        **GREEDY, messages=CHAT["messages"], max_completion_tokens=4, logprobs=True, top_logprobs=3
    )
    choice = reply.choices[0]
    assert (reply.object, reply.model) == ("chat.completion", "smol")
    assert (choice.message.role, choice.finish_reason) == ("assistant", "length")
    assert choice.message.content == "Gravity is a"
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries) == b"Gravity is a"
    for entry, expected in zip(entries, CHAT["top_logprobs"][:4], strict=True):
        top = [other.logprob for other in entry.top_logprobs]
        assert top == pytest.approx([value for _, value in expected[:3]], abs=TOLERANCE)
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(CHAT["prompt"]), 4)
    assert usage.total_tokens == len(CHAT["prompt"]) + 4
    assert usage.prompt_tokens_details.cached_tokens < usage.prompt_tokens


def test_the_clients_stream_helper_rebuilds_each_choice(client):
    parts = [{"type": "text", "text": CHAT["messages"][0]["content"]}]
    with client.chat.completions.stream(
        **GREEDY,
        messages=[{"role": "user", "content": parts}],
        n=2,
        stop=["mental force", "never said"],
        stream_options={"include_usage": True},
    ) as stream:
        reply = stream.get_final_completion()
    assert [choice.message.content for choice in reply.choices] == ["Gravity is a funda"] * 2
    assert [choice.finish_reason for choice in reply.choices] == ["stop"] * 2
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(CHAT["prompt"]), 12)


def test_a_chat_stream_starts_with_a_token_and_has_usage_only_when_asked(chat_server):
    body = GREEDY | {"messages": CHAT["messages"], "max_tokens": 3}
    plain = streamed(chat_server, "/v1/chat/completions", body)
    first = plain[0]["choices"][0]["delta"]
    assert first["role"] == "assistant" and first["content"]
    assert all(event["choices"] and "usage" not in event for event in plain)

    options = {"include_usage": True, "continuous_usage_stats": True}
    counted = streamed(chat_server, "/v1/chat/completions", body | {"stream_options": options})
    assert counted[-1]["choices"] == []
    assert [event["usage"]["completion_tokens"] for event in counted[-2:]] == [3, 3]


def test_end_of_sequence_ends_a_chat_unless_it_is_ignored(client):
    chat = GREEDY | {"messages": CHAT["messages"], "max_tokens": 3, "logit_bias": {"2": 100}}

    def outcome(**extra):
        reply = client.chat.completions.create(**chat, extra_body=extra)
        choice = reply.choices[0]
        return choice.message.content, choice.finish_reason, reply.usage.completion_tokens

    assert outcome() == ("", "stop", 1)
    assert outcome(min_tokens=2) == ("Gravity", "stop", 3)
    assert outcome(ignore_eos=True) == ("", "length", 3)
    assert outcome(no_stop_trim=True, skip_special_tokens=False) == ("<|im_end|>", "stop", 1)


def test_echo_gives_each_token_its_place_in_the_text(client):
    prompt = "<|im_start|>A café 🦙 is"
    request = GREEDY | {"prompt": prompt, "max_tokens": 3, "echo": True, "logprobs": 2}
    choice = client.completions.create(**request).choices[0]
    assert choice.text.startswith(prompt) and len(choice.text) > len(prompt)
    assert any(token.startswith("bytes:\\x") for token in choice.logprobs.tokens)
    for token, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
        assert token.startswith("bytes:") or choice.text.startswith(token, offset)

    with client.completions.create(**request, stream=True) as stream:
        parts = [chunk.choices[0] for chunk in stream]
    assert "".join(part.text for part in parts) == choice.text
    offsets = [offset for part in parts for offset in part.logprobs.text_offset]
    assert offsets == choice.logprobs.text_offset


def test_scoring_a_batch_as_lm_eval_does(tiny_server):
    prompts = [case["prompt"] + case["tokens"][:-1] for case in TINY]
    body = {"prompt": prompts, "echo": True, "max_tokens": 1, "logprobs": 1, "temperature": 0}
    choices = tiny_server.ok("/v1/completions", body | {"seed": 1234})["choices"]
    assert [choice["index"] for choice in choices] == list(range(len(TINY)))
    for case, choice in zip(TINY, choices, strict=True):
        scores, top = choice["logprobs"]["token_logprobs"], choice["logprobs"]["top_logprobs"]
        assert (scores[0], top[0]) == (None, None)
        expected = case["prompt_logprobs"] + case["logprobs"]
        assert scores[1:] == pytest.approx(expected, abs=TOLERANCE)
        context = len(case["prompt"])
        assert scores[context:] == [max(best.values()) for best in top[context:]]


@pytest.mark.parametrize("case", [TINY[0], TINY[2]], ids=["one token", "several"])
def test_scoring_without_generating(tiny_server, case):
    body = {"prompt": case["prompt"], "echo": True, "max_tokens": 0, "logprobs": 0}
    reply = tiny_server.ok("/v1/completions", body)
    scores = reply["choices"][0]["logprobs"]["token_logprobs"]
    assert scores[1:] == pytest.approx(case["prompt_logprobs"], abs=TOLERANCE)
    assert reply["usage"]["completion_tokens"] == 0


def test_a_seed_repeats_and_its_choices_differ(tiny_server):
    hot = {"temperature": 2, "top_p": 1, "ignore_eos": True}
    first, second = completed_ids(tiny_server, **hot, seed=5, n=2)
    assert first != second
    assert completed_ids(tiny_server, **hot, seed=5) == [first]
    assert completed_ids(tiny_server, **hot) != completed_ids(tiny_server, **hot)


@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1}], ids=str)
def test_each_filter_can_narrow_sampling_to_the_greedy_choice(tiny_server, narrowing):
    assert completed_ids(tiny_server, temperature=2, **narrowing) == [TINY[3]["tokens"]]


@pytest.mark.parametrize("penalty", ["frequency_penalty", "presence_penalty", "repetition_penalty"])
def test_a_penalty_changes_an_output_that_repeats_itself(tiny_server, penalty):
    case = min(TINY, key=lambda case: len(set(case["tokens"])))
    (ids,) = completed_ids(tiny_server, prompt=case["prompt"], temperature=0, **{penalty: 2})
    assert len(set(ids)) > len(set(case["tokens"]))


def test_generate_streams_cumulatively_as_bench_serving_expects(chat_server):
    body = {
        "text": chat_server.ok("/detokenize", {"tokens": CHAT["prompt"]})["prompt"],
        "sampling_params": {"temperature": 0.0, "max_new_tokens": 4, "ignore_eos": True},
        "lora_path": None,
        "return_logprob": False,
        "logprob_start_len": -1,
        "a_field_from_the_future": {"is": "ignored"},
    }
    *earlier, last = streamed(chat_server, "/generate", body)
    assert (last["text"], last["output_ids"]) == ("Gravity is a", CHAT["tokens"][:4])
    assert last["meta_info"]["finish_reason"] == {"type": "length", "length": 4}
    assert last["meta_info"]["e2e_latency"] > 0
    for event in earlier:
        assert last["text"].startswith(event["text"])
        assert event["output_ids"] == CHAT["tokens"][: event["meta_info"]["completion_tokens"]]
        assert event["meta_info"]["finish_reason"] is None


@pytest.mark.parametrize("start", [-1, 0, 9, 15, 16])
def test_input_logprobs_begin_at_logprob_start_len(tiny_server, start):
    case = TINY[3]
    body = {"input_ids": case["prompt"], "return_logprob": True, "logprob_start_len": start}
    params = {"sampling_params": {"max_new_tokens": 1}, "top_logprobs_num": 2}
    info = tiny_server.ok("/generate", body | params)["meta_info"]
    ids = case["prompt"][start:] if start >= 0 else []
    expected = [None, *case["prompt_logprobs"][start:]][: len(ids)]
    assert [entry[1] for entry in info["input_token_logprobs"]] == ids
    scores = [entry[0] for entry in info["input_token_logprobs"]]
    assert scores == pytest.approx(expected, abs=TOLERANCE)
    assert [top and len(top) for top in info["input_top_logprobs"]] == [
        None if score is None else 2 for score in expected
    ]


def test_a_batch_takes_settings_for_each_prompt(tiny_server):
    stop = TINY[1]["tokens"][0]
    body = {
        "input_ids": [TINY[0]["prompt"], TINY[1]["prompt"]],
        "rid": ["left", "right"],
        "sampling_params": [
            {"temperature": 0, "max_new_tokens": 3},
            {"temperature": 0, "stop_token_ids": [stop]},
        ],
    }
    left, right = tiny_server.ok("/generate", body)
    assert (left["meta_info"]["id"], left["output_ids"]) == ("left", TINY[0]["tokens"][:3])
    assert right["meta_info"]["finish_reason"] == {"type": "stop", "matched": stop}
    last = {event["index"]: event for event in streamed(tiny_server, "/generate", body)}
    assert [last[i]["output_ids"] for i in (0, 1)] == [left["output_ids"], [stop]]


def test_tokenize_shows_a_chats_exact_prompt(chat_server):
    chat = chat_server.ok("/tokenize", {"messages": CHAT["messages"]})
    assert (chat["tokens"], chat["count"]) == (CHAT["prompt"], len(CHAT["prompt"]))
    assert chat_server.ok("/tokenize", {"prompt": chat["prompt"]})["tokens"] == CHAT["prompt"]
    assert chat_server.ok("/detokenize", {"tokens": CHAT["tokens"]}) == {"prompt": CHAT["text"]}


def test_deepseeks_prompts_have_exactly_one_bos(tmp_path):
    bos = "<｜begin▁of▁sentence｜>"
    template = tmp_path / "template.jinja"
    template.write_text("{{ bos_token }}{{ messages[0].content }}")
    tokenizer = ROOT / "tests" / "text" / "data" / "tokenizers" / "deepseek_v3"
    model = ("--load-format", "dummy", "--json-model-override-args", '{"vocab_size": 1100}')
    text = ("--tokenizer-path", tokenizer, "--chat-template", template)
    with serving(FOLDER / "llama", *model, *text) as server:
        expected = server.ok("/tokenize", {"prompt": bos + "x", "add_special_tokens": False})[
            "tokens"
        ]
        chat = {"messages": [{"role": "user", "content": "x"}]}
        for path, body in [
            ("/v1/completions", {"prompt": "x"}),
            ("/v1/completions", {"prompt": bos + "x"}),
            ("/v1/chat/completions", chat),
            ("/v1/chat/completions", chat | {"add_special_tokens": True}),
        ]:
            assert server.ok("/tokenize", body)["tokens"] == expected
            reply = server.ok(path, body | {"max_tokens": 1, "return_token_ids": True})
            assert reply["choices"][0]["prompt_token_ids"] == expected
        reply = server.ok("/generate", {"text": "x", "sampling_params": {"max_new_tokens": 1}})
        assert reply["meta_info"]["prompt_tokens"] == len(expected) == 2


def test_extra_key_keeps_cached_prefixes_apart(tiny_server):
    def cached(key):
        body = {"input_ids": [7] * 40, "extra_key": key, "sampling_params": {"max_new_tokens": 1}}
        return tiny_server.ok("/generate", body)["meta_info"]["cached_tokens"] > 0

    assert [cached(key) for key in ("ours", "theirs", "ours")] == [False, False, True]


def test_a_foreign_web_page_cannot_post(tiny_server):
    for origin, status in ((tiny_server.url, 200), ("https://page.example", 403)):
        assert fetch(tiny_server, "/generate", {"input_ids": [5]}, {"Origin": origin})[0] == status


def test_the_info_routes(chat_server, client, small_model):
    (model,) = client.models.list().data
    context = json.loads((small_model / "config.json").read_text())["max_position_embeddings"]
    assert (model.id, model.max_model_len) == ("smol", context)
    assert client.models.retrieve("smol") == model
    assert chat_server.ok("/get_model_info")["model_path"] == str(small_model)
    server = chat_server.ok("/get_server_info")
    assert (server["tp_size"], len(server["internal_states"])) == (1, 1)
    config = json.loads((small_model / "tokenizer_config.json").read_text())
    assert chat_server.ok("/tokenizer_info").items() <= config.items()
    cluster = chat_server.ok("/cluster")
    assert (cluster["state"], cluster["incidents"]) == ("ready", [])
    assert [(rank["rank"], rank["phase"]) for rank in cluster["ranks"]] == [(0, "ready")]
    assert fetch(chat_server, "/health") == fetch(chat_server, "/health_generate") == (200, "")


def test_metrics_count_a_request(tiny_server):
    before = metrics(tiny_server)
    completed_ids(tiny_server, temperature=0)
    gained = {name: value - before[name] for name, value in metrics(tiny_server).items()}
    assert gained["sglang:prompt_tokens_total"] == len(TINY[3]["prompt"])
    assert gained["sglang:generation_tokens_total"] == 20
    assert gained["sglang:time_to_first_token_seconds_count"] == 1


@pytest.mark.parametrize("stream", [False, True])
def test_leaving_cancels(chat_server, stream):
    before = chat_server.settled_cluster()
    with sent(chat_server, "/v1/completions", ENDLESS | {"prompt": "One", "stream": stream}):
        eventually(lambda: chat_server.ok("/cluster")["load"]["running"], "the request to run")
    after = chat_server.settled_cluster()
    assert after["load"]["used_tokens"] == 0
    assert after["ranks"][0]["step"] - before["ranks"][0]["step"] < 8000  # It could take 8,191.


def test_abort_by_the_replys_id(chat_server, client):
    with client.completions.create(
        **GREEDY, prompt="One", stream=True, extra_body=ENDLESS
    ) as reply:
        chat_server.ok("/abort_request", {"rid": next(reply).id})
        assert list(reply)[-1].choices[0].finish_reason == "abort"


def test_the_api_key_guards_all_but_health():
    with serving(FOLDER / "llama", *EXACT, "--api-key", "sesame") as server:
        assert fetch(server, "/health")[0] == 200
        for path in ("/v1/models", "/metrics", "/cluster", "/health_generate", "/get_server_info"):
            for wrong in ("", "sesame", "Bearer ", "Bearer sesam", "Bearer sesamesesame"):
                assert fetch(server, path, headers={"Authorization": wrong})[0] == 401
            status, text = fetch(server, path, headers={"Authorization": "Bearer sesame"})
            assert status == 200 and "sesame" not in text
        with openai.OpenAI(base_url=server.url + "/v1", api_key="wrong") as client:
            with pytest.raises(openai.AuthenticationError):
                client.completions.create(model="any", prompt=[5])
            reply = client.with_options(api_key="sesame").completions.create(model="", prompt=[5])
            assert reply.usage.prompt_tokens == 1


def test_a_router_keeps_the_admin_key_and_the_origins_apart():
    keys = ("--api-key", "client", "--admin-api-key", "admin")
    client, admin = ({"Authorization": f"Bearer {key}"} for key in ("client", "admin"))
    flags = (*EXACT, *keys, "--allowed-origins", '["https://app.example"]', "--dp", 2)
    with serving(FOLDER / "llama", *flags) as router:
        assert fetch(router, "/flush_cache", {}, client)[0] == 401
        assert fetch(router, "/abort_request", {"abort_all": True}, client)[0] == 401
        assert fetch(router, "/flush_cache", {}, admin)[0] == 200
        for origin, status in (("https://app.example", 200), ("https://page.example", 403)):
            headers = client | {"Origin": origin}
            assert fetch(router, "/generate", {"input_ids": [5]}, headers)[0] == status


TOOL = {"type": "function", "function": {"name": "f"}}
VALID = {
    "/v1/completions": {"prompt": "Hi"},
    "/v1/chat/completions": {"messages": CHAT["messages"]},
    "/generate": {"text": "Hi"},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {},
    "/abort_request": {},
}
BAD = {
    "/v1/completions": [
        ({"prompt": None}, "prompt is null"),
        ({"prompt": ""}, "prompt is empty"),
        ({"prompt": []}, "prompt is empty"),
        ({"prompt": [1, "a"]}, 'prompt[1] is "a"'),
        ({"prompt": [1, -1]}, "prompt[1] is -1"),
        ({"prompt": [1, 2**32]}, "prompt[1] is 4294967296"),
        ({"prompt": [[1], [49152]]}, "prompt[1]: token id 49152"),
        ({"prompt": [7] * 8192}, "it has 8192 tokens"),
        ({"max_tokens": 8192}, "ask for at most 8191"),
        ({"max_tokens": -1}, "max_tokens is -1"),
        ({"max_tokens": 1.5}, "max_tokens is 1.5"),
        ({"max_tokens": 2, "min_tokens": 3}, "min_tokens is 3"),
        ({"temperature": -0.5}, "temperature is -0.5"),
        ({"temperature": "hot"}, 'temperature is "hot"'),
        ({"top_p": 0}, "top_p is 0"),
        ({"top_k": -2}, "top_k is -2"),
        ({"n": 129}, "from 1 to 128"),
        ({"best_of": 2}, "best_of is 2"),
        ({"logprobs": 21}, "from 0 to 20"),
        ({"seed": "x"}, 'seed is "x"'),
        ({"stop": [3]}, "stop[0] is 3"),
        ({"stop": ["x"] * 65}, "at most 64"),
        ({"stop_token_ids": [49152]}, "stop_token_ids[0] is 49152"),
        ({"logit_bias": {"the": 1}}, "logit_bias.the"),
        ({"logit_bias": {"3": 101}}, "from -100 to 100"),
        ({"stream_options": 1}, "stream_options is 1"),
        ({"regex": "(a"}, "regex: the grammar is not valid"),
        ({"regex": "a", "ignore_eos": True}, "regex decides where the output ends"),
        ({"suffix": "end"}, "not supported"),
    ],
    "/v1/chat/completions": [
        ({"messages": []}, "messages is []"),
        ({"messages": "Hi"}, 'messages is "Hi"'),
        ({"messages": [{"content": "Hi"}]}, "role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"messages": [{"role": "user", "content": "a " * 9000}]}, "too long"),
        ({"top_logprobs": 2}, "set logprobs to true"),
        ({"tools": 3}, "tools"),
        ({"tool_choice": "required"}, "no tools to call"),
        ({"tools": [TOOL], "tool_choice": {"function": {"name": "g"}}}, "one of the tools"),
        ({"response_format": {"type": "yaml"}}, 'response_format.type is "yaml"'),
        ({"response_format": {"type": "json_schema"}}, "schema is missing"),
        ({"chat_template_kwargs": []}, "chat_template_kwargs is []"),
    ],
    "/generate": [
        ({"text": None}, "input_ids"),
        ({"input_ids": [1]}, "not both"),
        ({"text": [1]}, "it must be a string"),
        ({"sampling_params": {"top_p": 2}}, "sampling_params.top_p is 2"),
        ({"sampling_params": {"json_schema": "{"}}, "not valid JSON"),
        ({"regex": "a"}, "belongs in sampling_params"),
        ({"text": ["a", "b"], "rid": ["only"]}, "each of the 2 prompts"),
        ({"return_logprob": True, "logprob_start_len": 9}, "logprob_start_len is 9"),
        ({"lora_path": "adapter"}, "not supported"),
    ],
    "/tokenize": [({"prompt": 1}, "prompt is 1"), ({"prompt": None}, "prompt or messages")],
    "/detokenize": [({}, "tokens is missing"), ({"tokens": [49152]}, "0 to 49151")],
    "/abort_request": [({}, "abort_all")],
}


@pytest.mark.parametrize(
    ("path", "change", "part"),
    [pytest.param(path, *row, id=f"{path} {row[1]}") for path in BAD for row in BAD[path]],
)
def test_a_bad_request_gets_a_400_even_if_it_asks_for_a_stream(chat_server, path, change, part):
    status, error = chat_server.request(path, VALID[path] | change | {"stream": True})
    assert (status, error["object"], error["code"]) == (400, "error", 400)
    assert part in error["message"]
    assert error["error"]["message"] == error["message"]


@pytest.mark.parametrize(
    ("body", "part"),
    [
        (b"", "not valid JSON"),
        (b'{"text": ', "not valid JSON"),
        (b'{"text": "\xff"}', "not valid JSON"),
        (b'{"text": "\\ud800"}', "not valid JSON"),
        (b'{"text": 1e999}', "not valid JSON"),
        (b"[1]", "must be a JSON object"),
        (b"[" * 100_000, "deeper than 128"),
    ],
    ids=range(7),
)
def test_a_body_that_is_not_a_json_object(tiny_server, body, part):
    status, text = fetch(tiny_server, "/generate", body)
    assert status == 400
    assert part in json.loads(text)["message"]


def test_the_client_sees_which_field_was_wrong(client):
    with pytest.raises(openai.BadRequestError, match="from 0 to 1") as caught:
        client.chat.completions.create(**GREEDY, messages=CHAT["messages"], top_p=2)
    assert caught.value.param == "top_p"


def test_text_needs_a_tokenizer(tiny_server):
    with_stop = ("/v1/completions", {"prompt": [5], "stop": "."})
    for path, body in [*VALID.items(), with_stop]:
        if path != "/abort_request":
            status, error = tiny_server.request(path, body)
            assert status == 400 and "--skip-tokenizer-init" in error["message"]


def test_an_unknown_route_or_method(tiny_server):
    assert tiny_server.request("/chat/completions", {})[0] == 404
    assert tiny_server.request("/generate")[0] == 405
