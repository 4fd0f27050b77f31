"""Quantised checkpoints, GLM and Kimi are served as transformers runs their dequantised weights."""

import json
import shutil

import pytest
from cell import ROOT, run, serving
from reference import EXACT, FOLDER, cases_of, check_together

FORMATS = FOLDER / "formats"
NAMES = sorted(path.parent.name for path in FORMATS.glob("*/config.json"))
LANES = "--tp 4 --dp 2 --enable-dp-attention"
MOVING = "--enable-eplb --ep-num-redundant-experts 4 --eplb-rebalance-num-iterations 3"
LAYOUTS = {
    "tp": "--tp 2",
    "dp-pp": f"{LANES} --pp 3 --chunked-prefill-size 32",
    "ep": f"{LANES} --ep 4 --moe-a2a-backend deepep {MOVING}",
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", NAMES)
def test_layouts(name, layout):
    nodes = 2 if layout == "tp" else 1
    with serving(FORMATS / name, *EXACT, *LAYOUTS[layout].split(), nodes=nodes) as server:
        check_together(server, cases_of(f"formats/{name}"))


def test_a_selection_passes_through_stages_that_have_no_indexer():
    with serving(FORMATS / "glm_nvfp4", *EXACT, "--pp", 5) as server:
        check_together(server, cases_of("formats/glm_nvfp4"))


def test_glms_mtp_layer_changes_no_reply():
    changes = ["--json-model-override-args", '{"num_nextn_predict_layers": 1}']
    flags = [*EXACT, *changes, "--load-format", "dummy", "--tp", 2]
    request = {"input_ids": list(range(40)), "sampling_params": {"temperature": 0}}
    request["sampling_params"] |= {"max_new_tokens": 24, "ignore_eos": True}
    replies = []
    for drafter in ([], ["--speculative-algorithm", "NEXTN", "--speculative-fixed-depth"]):
        with serving(FORMATS / "glm_nvfp4", *flags, *drafter) as server:
            replies.append(server.ok("/generate", request))
    plain, drafted = replies
    assert drafted["output_ids"] == plain["output_ids"]
    assert drafted["meta_info"]["spec_verify_ct"] > 0


def test_rehearsal_of_a_stage_that_is_sent_its_selection():
    flags = "--pp 5 --rehearse 1 --device cpu --batch-size 2 --output-len 2 --prefill-len 64"
    result = run("bench", FORMATS / "glm_nvfp4", *flags.split(), "--json")
    assert result.returncode == 0, result.stderr
    [cell] = json.loads(result.stdout)["cells"]
    assert [step["kind"] for step in cell["steps"]] == ["decode", "prefill"]


@pytest.mark.parametrize("name", ["awq", "compressed_mixed", "deepseek_nvfp4"])
def test_dequantised_while_loading(name, tmp_path):
    """A checkpoint whose other matrices are float32 is then held exactly."""
    shutil.copytree(FORMATS / name, tmp_path, dirs_exist_ok=True)
    flags = ["--tp", 3, "--json-model-override-args", '{"quantization_config": null}']
    widen_head(tmp_path / "model.safetensors")
    with serving(tmp_path, *EXACT, *flags) as server:
        check_together(server, cases_of(f"formats/{name}"))


def widen_head(path):
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    header, data = json.loads(content[8:start]), content[start:]
    begin, end = header["lm_head.weight"]["data_offsets"]
    wide = b"".join(b"\0\0" + data[at : at + 2] for at in range(begin, end, 2))
    header["lm_head.weight"] |= {"dtype": "F32", "data_offsets": [len(data), len(data + wide)]}
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data + wide)


def planned(*words):
    result = run("plan", "--json", *words)
    assert result.returncode == 0, result.stdout + result.stderr
    [cell] = json.loads(result.stdout)["cells"]
    return cell


PUBLISHED_BYTES = json.loads((FORMATS / "published_bytes.json").read_text())


@pytest.mark.parametrize("name", PUBLISHED_BYTES)
def test_plan_gives_the_published_weights(model_files, name):
    cell = planned(model_files / name, "--pp", 16, "--nnodes", 2, "--gpu", "h200")
    held = sum(rank["weight_bytes"] for rank in cell["ranks"])
    assert held == pytest.approx(PUBLISHED_BYTES[name], rel=0.01)


def test_plan_counts_the_operands_of_fp4_products_only_where_they_run(model_files):
    def more_on_blackwell(name, *flags):
        hopper, blackwell = (
            planned(model_files / name, "--tp", 8, "--gpu", gpu, *flags)["ranks"][0][
                "scratch_bytes"
            ]
            for gpu in ("h200", "b200")
        )
        return blackwell - hopper

    # 8 experts for each token, of 256 x 7168 on a rank: the inputs, the sums of gate and up,
    # 128 MiB of codes with their scales, and up to a band of the inputs' scales for each expert.
    tokens = 2048
    least = 8 * tokens * (7168 * 9 / 16 + 512 * 2) + 127 * 2**20 * 9 / 8
    more = more_on_blackwell("DeepSeek-V3.1-NVFP4", "--chunked-prefill-size", tokens)
    assert least < more < 1.25 * least
    assert more_on_blackwell("DeepSeek-V3.1-NVFP4", "--enable-deterministic-inference") == 0
    assert more_on_blackwell("Kimi-K2.5") == 0


def test_a_checkpoint_may_ask_for_an_fp8_cache(model_files):
    def bytes_per_token(*flags):
        cell = planned(model_files / "DeepSeek-V3.1-NVFP4", "--tp", 8, *flags)
        return cell["ranks"][0]["kv_bytes_per_token"]

    assert bytes_per_token("--quantization", "modelopt_fp4") == 61 * 656
    assert bytes_per_token("--kv-cache-dtype", "bf16") == 61 * 1152


ARGUMENTS = {
    "type": "object",
    "properties": {"code": {"enum": ["7", "true"]}, "count": {"type": "integer", "enum": [7]}},
    "required": ["code", "count"],
}


@pytest.mark.parametrize("parser", ["glm47", "kimi_k2"])
def test_a_forced_call_is_written_and_read_back(parser, tmp_path):
    shutil.copytree(ROOT / "tests/text/data/tokenizers/kimi", tmp_path, dirs_exist_ok=True)
    shutil.copy(FORMATS / "kimi_int4/config.json", tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    changes = json.dumps({"vocab_size": 1256, "eos_token_id": 1001})
    flags = ["--load-format", "dummy", "--json-model-override-args", changes]
    request = {
        "messages": [{"role": "user", "content": "Hi"}],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": ARGUMENTS}}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "n": 8,
        "seed": 0,
    }
    with serving(tmp_path, *flags, "--tool-call-parser", parser) as server:
        choices = server.ok("/v1/chat/completions", request)["choices"]
    for choice in choices:
        [call] = choice["message"]["tool_calls"]
        assert choice["finish_reason"] == "tool_calls"
        assert call["id"].startswith("functions.f:" if parser == "kimi_k2" else "call_")
        arguments = json.loads(call["function"]["arguments"])
        assert arguments in ({"code": "7", "count": 7}, {"code": "true", "count": 7})
