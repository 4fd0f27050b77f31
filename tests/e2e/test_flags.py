"""Flags and config files are read as the other engines read them, and then acted on."""

import json
import shutil
import urllib.error
import urllib.request

import pytest
from cell import PATIENCE, Node, Server, run, serving
from reference import EXACT, FOLDER, GPU_SHAPED, cases_of

TINY = FOLDER / "deepseek_v2_lite"  # Its context is 2560 tokens.
PLANNED = GPU_SHAPED / "deepseek_v3"  # So is this one's.
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
YARN = '{"rope_type":"yarn","factor":4.0,"original_max_position_embeddings":32768}'
ALLOW_LONG = {
    "sglang": "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN",
    "vllm": "VLLM_ALLOW_LONG_MAX_MODEL_LEN",
    "trtllm": "TLLM_ALLOW_LONG_MAX_MODEL_LEN",
}
LENGTH = {"sglang": "--context-length", "vllm": "--max-model-len", "trtllm": "--max_seq_len"}


def plan(model, flags, env=None):
    result = run("plan", model, "--json", "--gpu", "h200", *flags.split(), env=env)
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads(result.stdout)["cells"][0]


def config(tmp_path, text):
    (tmp_path / "config.yaml").write_text(text)
    return f"--config {tmp_path / 'config.yaml'}"


@pytest.mark.parametrize(
    ("dialect", "recipe"),
    [
        ("vllm", f'--hf-overrides {{"rope_parameters":{YARN}}}'),
        ("vllm", f'--hf-overrides {{"rope_scaling":{YARN}}}'),
        ("vllm", f"--hf-overrides.rope_parameters {YARN}"),
        ("vllm", f'--rope-scaling {YARN} --hf-overrides {{"num_hidden_layers":2}}'),
        ("vllm", f"--rope-scaling {YARN.replace('rope_type', 'type')} --rope-theta 1000000"),
        ("vllm", f"hf-overrides:\n  rope_parameters: {YARN}"),
        ("sglang", f'--json-model-override-args {{"rope_scaling":{YARN}}}'),
        ("sglang", f'--json-model-override-args {{"rope_parameters":{YARN}}}'),
        ("trtllm", f"model_kwargs:\n  rope_scaling: {YARN}"),
    ],
)
def test_qwens_recipe_for_a_long_context(model_files, tmp_path, dialect, recipe):
    flags = f"--dialect {dialect} {recipe if recipe[0] == '-' else config(tmp_path, recipe)}"
    model = model_files / "Qwen3-30B-A3B"
    cell = plan(model, f"{flags} {LENGTH[dialect]} 131072")
    assert cell["lane_limits"]["context_length"] == 131072
    beyond = run("plan", model, "--gpu", "h200", *flags.split(), LENGTH[dialect], 131073)
    assert beyond.returncode == 1 and "more than the model's 131072" in beyond.stdout


@pytest.mark.parametrize("dialect", ALLOW_LONG)
def test_each_engines_variable_lifts_the_models_limit(dialect):
    flags, variable = f"--dialect {dialect} {LENGTH[dialect]} 5000", ALLOW_LONG[dialect]
    assert plan(PLANNED, flags, {variable: "1"})["lane_limits"]["context_length"] == 5000
    refused = run("plan", PLANNED, *flags.split(), env={variable: "0"})
    assert refused.returncode == 1 and f"{variable}=1" in refused.stdout


@pytest.mark.parametrize(
    ("flags", "limit", "expected"),
    [
        ("--dialect vllm --max-model-len 32k", "context_length", 32000),
        ("--dialect vllm --max-model-len 32K", "context_length", 32768),
        ("--dialect vllm --max-model-len=25.6k", "context_length", 25600),
        ("--dialect vllm --max-model-len 0.1m", "context_length", 100000),
        ("--dialect vllm --max-model-len 9 --max-model-len -1", "context_length", 163840),
        ("--dialect vllm --max-model-len Auto", "context_length", 163840),
        ("--dialect vllm --max-model-len None", "context_length", 163840),
        ("--dialect vllm --max-num-batched-tokens 4k", "prompt_tokens_per_step", 4000),
        ("--dialect vllm --max-num-scheduled-tokens 1K", "prompt_tokens_per_step", 1024),
        ("--dialect vllm --num-gpu-blocks-override 100 --block-size 64", "kv_tokens", 6400),
        ("--dialect vllm --max-num-active-seqs 5 --max-num-seqs 9", "running_requests", 5),
        ("--dialect vllm --no-async-scheduling", "steps_in_flight", 1),
        ("--context-length 32k", "context_length", 32000),
        ("--context-length 32Ki", "context_length", 32768),
        ("--context 32_768", "context_length", 32768),
        ("--max-total-tokens 1M", "kv_tokens", 1000000),
        ("--max-prefill-tokens 2Ki", "prompt_tokens_per_step", 2048),
        ("--dialect trtllm --set kv_cache_config.max_tokens=640", "kv_tokens", 640),
    ],
)
def test_sizes(flags, limit, expected):
    assert plan(GPU_SHAPED / "deepseek_v32", flags)["lane_limits"][limit] == expected


@pytest.mark.parametrize("size", ["1.5K", "32kb", "k", "-2", "1Ki", "9t", "1e3"])
def test_a_size_that_vllm_would_not_take(size):
    result = run("plan", PLANNED, "--dialect", "vllm", "--max-model-len", size)
    assert result.returncode == 2 and f"--max-model-len is '{size}'" in result.stderr


def test_a_kv_cache_in_bytes():
    [rank] = plan(PLANNED, "--dialect vllm --kv-cache-memory-bytes 1M")["ranks"]
    assert 0 <= 2**20 - rank["kv_bytes"] < 64 * rank["kv_bytes_per_token"]


@pytest.mark.parametrize(
    ("dialect", "setting", "sizes"),
    [
        ("vllm", '--compilation-config {"mode":0,"cudagraph_capture_sizes":[1,4]}', [1, 4]),
        ("vllm", "-cc.cudagraph_capture_sizes=[1,4]", [1, 4]),
        ("vllm", "--compilation_config.max_cudagraph_capture_size 2", [1, 2]),
        ("vllm", "compilation-config:\n  cudagraph_mode: NONE", []),
        ("vllm", """compilation_config: '{"cudagraph_capture_sizes": [3]}'""", [3]),
        ("sglang", '--cuda-graph-config {"decode":{"max_bs":4},"prefill":{"max_bs":9}}', [1, 2, 4]),
        ("sglang", "--cuda-graph-bs-decode 2 5", [2, 5]),
        ("sglang", "--disable-decode-cuda-graph", []),
        ("trtllm", "cuda_graph_config: null", []),
    ],
)
def test_a_key_of_a_json_flag_in_each_spelling(tmp_path, dialect, setting, sizes):
    flags = setting if setting[0] == "-" else config(tmp_path, setting)
    assert plan(PLANNED, f"--dialect {dialect} {flags}")["layout"]["graph_buckets"] == sizes


NO_GRAPHS = '{"cudagraph_mode":"NONE"}'
UP_TO_TWO = '{"max_cudagraph_capture_size":2}'


@pytest.mark.parametrize(
    ("dialect", "file", "flags", "sizes"),
    [
        ("vllm", "", f"-cc {NO_GRAPHS} --compilation-config {UP_TO_TWO}", [1, 2]),
        ("vllm", f"compilation-config: {NO_GRAPHS}", f"-cc {UP_TO_TWO}", [1, 2]),
        ("vllm", "", "-cc.max_cudagraph_capture_size 2 -cc.mode 0", [1, 2]),
        ("vllm", "", f"-cc {NO_GRAPHS} -cc.max_cudagraph_capture_size 2", [1, 2]),
        ("vllm", "", f"-cc.max_cudagraph_capture_size 2 -cc {NO_GRAPHS}", [1, 2]),
        ("vllm", "", f"--max-cudagraph-capture-size 2 -cc {NO_GRAPHS} -cc {{}}", [1, 2]),
        (
            "sglang",
            'cuda-graph-config: {"decode":{"bs":[3]}}',
            '--cuda-graph-config {"decode":{"max_bs":4}}',
            [1, 2, 4],
        ),
        (
            "trtllm",
            "cuda_graph_config: {max_batch_size: 2}",
            "--set cuda_graph_config.enable_padding=true",
            [1, 2],
        ),
    ],
)
def test_a_repeated_json_flag_is_read_as_its_engine_does(tmp_path, dialect, file, flags, sizes):
    cell = plan(PLANNED, f"--dialect {dialect} {config(tmp_path, file)} {flags}")
    assert cell["layout"]["graph_buckets"] == sizes


@pytest.mark.parametrize(
    ("dialect", "flags", "layers", "fate"),
    [
        ("vllm", '{0} {{"num_hidden_layers":1}} {0}.rope_theta 500', 4, "no effect"),
        ("vllm", '{0}.num_hidden_layers 2 {0} {{"num_hidden_layers":1}} {0}.a 1', 2, "no effect"),
        ("sglang", '{0} {{"num_hidden_layers":1}} {0}.rope_theta 500', 1, "honoured"),
        ("sglang", '{0} {{"num_hidden_layers":1}} {0} {{}}', 4, "no effect"),
    ],
)
def test_a_json_value_that_is_replaced_is_reported(dialect, flags, layers, fate):
    cell = plan(PLANNED, f"--dialect {dialect} {flags.format('--hf-overrides')}")
    assert cell["ranks"][0]["layers"] == [0, layers]
    [whole] = [flag for flag in cell["flags"] if '"num_hidden_layers":1' in flag["value"]]
    assert whole["fate"] == fate


def test_all_of_a_commands_problems_are_named_at_once(tmp_path):
    flags = "--tp 4 --ep 3 --pp 9 --context-length 9999 --bogus 1 --page-size x --enable-lora"
    words = [*flags.split(), *config(tmp_path, "max-runing-requests: 1").split()]
    in_flags = ["--bogus", "--page-size is 'x'", "--enable-lora is refused", "line 1: unknown key"]
    in_layout = ["expert-parallel size of 3", "9 pipeline stages", "context length of 9999"]
    result = run("plan", PLANNED, "--json", *words)
    problems = " ".join(json.loads(result.stdout)["cells"][0]["problems"])
    assert result.returncode == 2
    assert [part for part in in_flags + in_layout if part not in problems] == []
    result = run("serve", TINY, *words)
    assert result.returncode == 2 and "4 problems" in result.stderr
    assert [part for part in in_flags if part not in result.stderr] == []


@pytest.mark.parametrize(
    ("text", "part"),
    [
        ("tp-size: 2\n---\npp-size: 2\n", "second YAML document"),
        ("tp-size: [2, 4]\n", "line 1: tp-size takes one value"),
        ("tp-size:\n  size: 2\n", "line 2: unknown key tp-size.size"),
        ("\npage-size: big\n", "line 2: page-size is 'big'"),
        ("cuda-graph-config:\n\tdecode: 1\n\tprefill: 2\n", "not tabs"),
        ("tp-size:\u00a02\npp-size: 2\n", "no-break spaces"),
        ("a: &a {b: *a}\n", "nested too deeply"),
    ],
)
def test_a_config_file_that_would_be_misread(tmp_path, text, part):
    result = run("plan", PLANNED, *config(tmp_path, text).split())
    assert result.returncode == 2 and part in result.stderr


def test_an_empty_key_is_reported_and_a_refused_one_can_be_turned_off(tmp_path):
    cell = plan(PLANNED, config(tmp_path, "api-key:\nenable-lora: true\n") + " --no-enable-lora")
    fates = {flag["name"]: flag["fate"] for flag in cell["flags"]}
    assert (fates["api-key"], fates["enable-lora"]) == ("no effect", "no effect")


def test_every_config_file_is_read(tmp_path):
    (tmp_path / "first.yaml").write_text("tp-size: 4\npp-size: 2\nenable-lora: []\n")
    cell = plan(PLANNED, f"--config {tmp_path / 'first.yaml'} {config(tmp_path, 'tp-size: 3')}")
    assert (cell["layout"]["lane_width"], cell["layout"]["stages"]) == (3, 2)


@pytest.mark.parametrize("flag", ["--api-key", "--served-model-name"])
def test_the_model_may_follow_a_flag_that_takes_several_values(flag):
    assert run("plan", flag, "one", PLANNED).returncode == 0


def completion(server, **fields):
    body = {"prompt": cases_of("deepseek_v2_lite")[0]["prompt"], "ignore_eos": True} | fields
    return server.ok("/v1/completions", body)


@pytest.fixture(scope="module", params=["cell", "router"])
def configured(request):
    """A cell with defaults for its requests, by itself and behind a router."""
    flags = """--dialect vllm --served-model-name first second --max-model-len 4K
        --override-generation-config {"temperature":0,"max_new_tokens":6} --allow-auto-truncate"""
    with serving(TINY, *EXACT, *flags.split(), env={ALLOW_LONG["vllm"]: "1"}) as cell:
        if request.param == "cell":
            yield cell
            return
        with Node("route", "--worker", cell.url, "--port", 0) as router:
            yield Server([router])


def test_every_served_name_is_served(configured):
    assert [model["id"] for model in configured.ok("/v1/models")["data"]] == ["first", "second"]
    assert completion(configured, model="second")["model"] == "first"


def test_the_generation_config_sets_defaults_and_a_cap(configured):
    reply = completion(configured, max_tokens=50)["choices"][0]
    assert reply["token_ids"] == cases_of("deepseek_v2_lite")[0]["tokens"][:6]


def test_a_prompt_is_cut_to_a_context_that_is_longer_than_the_models(configured):
    prompt = [3 + index % 97 for index in range(4200)]
    cut = completion(configured, prompt=prompt, max_tokens=5, logprobs=1)
    whole = completion(configured, prompt=prompt[:4095], max_tokens=1, logprobs=1)
    assert (cut["usage"]["prompt_tokens"], cut["usage"]["completion_tokens"]) == (4095, 1)
    assert cut["choices"][0]["token_ids"] == whole["choices"][0]["token_ids"]


def test_defaults_for_penalties_usage_and_token_labels():
    flags = """--dialect vllm --enable-force-include-usage --return-tokens-as-token-ids
        --override-generation-config {"presence_penalty":-2,"frequency_penalty":-1}"""
    with serving(TINY, *EXACT, *flags.split()) as server:

        def tokens(**fields):
            return completion(server, temperature=0, **fields)["choices"][0]["token_ids"]

        assert tokens() == tokens(presence_penalty=-2, frequency_penalty=-1)
        assert tokens() != tokens(presence_penalty=0, frequency_penalty=0)
        body = json.dumps({"prompt": [5], "max_tokens": 2, "logprobs": 1, "stream": True})
        events = OPENER.open(server.url + "/v1/completions", body.encode(), PATIENCE).read()
        assert b'"total_tokens":3' in events and b'"token_id:' in events


def test_a_model_is_found_in_the_download_folder(tmp_path):
    repository, commit = tmp_path / "models--some--model", "a" * 40
    shutil.copytree(PLANNED, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    offline = {"HF_HUB_OFFLINE": "1"}
    assert run("plan", "some/model", env=offline).returncode != 0
    assert plan("some/model", f"--download-dir {tmp_path}", offline)["verified"]


def status_with(server, key):
    request = urllib.request.Request(server.url + "/v1/models")
    request.add_header("Authorization", f"Bearer {key}")
    try:
        return OPENER.open(request, timeout=PATIENCE).status
    except urllib.error.HTTPError as error:
        return error.status


def test_any_of_several_api_keys_will_do():
    with serving(TINY, *EXACT, "--dialect", "vllm", "--api-key", "", "a", "b") as server:
        assert [status_with(server, key) for key in ("a", "b", "c", "")] == [200, 200, 401, 401]


def test_template_arguments_and_sampling_defaults(small_model, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{{ mood if messages }} {{ thinking }} {{ enable_thinking }}")
    model = tmp_path / "model"
    model.mkdir()
    (model / "config.json").write_bytes((TINY / "config.json").read_bytes())
    (model / "generation_config.json").write_text('{"temperature": 0.25, "top_k": 3}')
    flags = f"""--load-format dummy --tokenizer {small_model} --chat-template {template}
        --default-chat-template-kwargs {{"mood":"calm"}} --sampling-defaults openai
        --preferred-sampling-params {{"top_p":0.5}}
        --json-model-override-args {{"vocab_size":49152}}"""
    with serving(model, *flags.split(), env={"SGLANG_DEFAULT_THINKING": "1"}) as server:

        def prompt(**fields):
            body = {"messages": [{"role": "user", "content": "hi"}]} | fields
            return server.ok("/tokenize", body)["prompt"]

        assert prompt() == "calm True True"
        assert prompt(reasoning_effort="none") == "calm False False"
        own = {"mood": "glad", "enable_thinking": False}
        assert prompt(chat_template_kwargs=own) == "glad False False"
        assert server.ok("/get_model_info")["preferred_sampling_params"] == {"top_p": 0.5}


def test_the_tokenizer_mode_of_v32_gives_its_prompt_format(small_model):
    flags = f"""--load-format dummy --tokenizer {small_model} --tokenizer-mode deepseek_v32
        --json-model-override-args {{"vocab_size":49152}}"""
    with serving(TINY, *flags.split()) as server:
        prompt = server.ok("/tokenize", {"messages": [{"role": "user", "content": "hi"}]})["prompt"]
    assert "User\uff5c>hi<\uff5cAssistant" in prompt
