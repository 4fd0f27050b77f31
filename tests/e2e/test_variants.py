"""A config's aliases, absent keys and tied tensors mean what they do in transformers."""

import runpy

import pytest
from cell import run, serving
from reference import EXACT, FOLDER, cases_of, check_alone

SCRIPT = runpy.run_path(str(FOLDER / "variants.py"))
VARIANTS, Variant, copy = SCRIPT["VARIANTS"], SCRIPT["Variant"], SCRIPT["copy"]
CASES = {case["variant"]: case for case in cases_of("variants")}


@pytest.mark.parametrize("name", VARIANTS)
def test_as_in_transformers(name, tmp_path):
    with serving(copy(VARIANTS[name], tmp_path), *EXACT) as server:
        check_alone(server, [CASES[name]])


def test_an_untied_model_without_a_head_is_refused(tmp_path):
    result = run("serve", copy(Variant("llama", {"tie_word_embeddings": False}), tmp_path), *EXACT)
    assert result.returncode == 2
    assert "lacks the tensor lm_head.weight" in result.stderr
    assert "tie_word_embeddings" in result.stderr


def test_an_update_cannot_untie_the_head(tmp_path):
    tied = copy(Variant("qwen3", SCRIPT["TIED"], (SCRIPT["HEAD"],)), tmp_path / "tied")
    apart = copy(Variant("qwen3", SCRIPT["TIED"]), tmp_path / "apart")
    with serving(tied, *EXACT) as server:
        status, reply = server.request("/update_weights_from_disk", {"model_path": str(apart)})
    assert status == 400 and "differs from its embedding" in reply["message"]
