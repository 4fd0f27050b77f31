"""On a GPU, at the published models' widths, logprobs are about as close to transformers' float32
as transformers' own reduced precision is. It needs torch and transformers; -s shows the figures.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from cell import serving
from reference import FOLDER

if not Path("/dev/nvidiactl").exists():
    pytest.skip("this machine has no GPU", allow_module_level=True)
torch = pytest.importorskip("torch")
sys.path.append(str(FOLDER))
checkpoints = pytest.importorskip("random_checkpoint")

pytestmark = pytest.mark.filterwarnings("default")

FACTOR = 2
NEW_TOKENS = 48
PROMPT_LENGTHS = (1, 5, 33, 64, 65, 130, 300, 700)
SMALL = ("--max-running-requests", 16, "--chunked-prefill-size", 512, "--max-total-tokens", 8192)


@pytest.fixture(scope="module")
def shared_gpu():
    """The environment of a private MPS daemon, without which ranks on one GPU take turns slowly."""
    with tempfile.TemporaryDirectory() as folder:
        env = {"CUDA_MPS_PIPE_DIRECTORY": folder, "CUDA_MPS_LOG_DIRECTORY": folder}
        control = {"env": os.environ | env, "check": True, "text": True}
        subprocess.run(["nvidia-cuda-mps-control", "-d"], **control)
        yield env
        subprocess.run(["nvidia-cuda-mps-control"], input="quit\n", **control)


class Subject:
    """A random checkpoint, with transformers' exact model and its rounded one."""

    def __init__(self, folder, config):
        checkpoints.write_checkpoint(folder, config, device="cuda")
        self.folder = folder
        self.vocab_size = config["vocab_size"]
        self.exact = checkpoints.load_reference(folder, torch.float32).cuda()
        self.rounded = checkpoints.load_reference(folder, torch.bfloat16).cuda()

    def errors(self, prompt, reply):
        """Each position's mean error over the likeliest tokens: ours, and the rounded model's."""
        info = reply["meta_info"]
        top = info["input_top_logprobs"][1:] + info["output_top_logprobs"]
        ids = torch.tensor([[entry[1] for entry in position] for position in top]).cuda()
        ours = torch.tensor([[entry[0] for entry in position] for position in top]).cuda()
        tokens = torch.tensor([prompt + reply["output_ids"][:-1]]).cuda()
        with torch.no_grad():
            exact, rounded = (
                model(tokens).logits[0].float().log_softmax(-1).gather(1, ids)
                for model in (self.exact, self.rounded)
            )
        return torch.stack([(ours - exact).abs().mean(1), (rounded - exact).abs().mean(1)])

    def check(self, flags, env, lengths=PROMPT_LENGTHS):
        rng = random.Random(0)
        prompts = [[rng.randrange(self.vocab_size) for _ in range(length)] for length in lengths]
        request = {
            "input_ids": prompts,
            "sampling_params": {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True},
            "return_logprob": True,
            "logprob_start_len": 0,
            "top_logprobs_num": 20,
        }
        words = ["--device", "cuda", "--skip-tokenizer-init", *SMALL, *flags.split()]
        with serving(self.folder, *words, env=env) as server:
            replies = server.ok("/generate", request)
        errors = [self.errors(*pair) for pair in zip(prompts, replies, strict=True)]
        parts = {
            "prefill": torch.cat([each[:, : 1 - NEW_TOKENS] for each in errors], 1).mean(1),
            "decode": torch.cat([each[:, 1 - NEW_TOKENS :] for each in errors], 1).mean(1),
        }
        for part, (ours, theirs) in parts.items():
            print(
                f"\n{self.folder.name} {flags}: {part} error {ours:.4f}, reference's {theirs:.4f}"
            )
        assert all(ours <= FACTOR * theirs for ours, theirs in parts.values())


@contextmanager
def subject_of(model_files, name, **changes):
    config = json.loads((model_files / name / "config.json").read_text()) | changes
    with tempfile.TemporaryDirectory() as folder:
        yield Subject(Path(folder) / name, config)


class TestV2Lite:
    @pytest.fixture(scope="class")
    @classmethod
    def subject(cls, model_files):
        with subject_of(model_files, "DeepSeek-V2-Lite", num_hidden_layers=4) as subject:
            yield subject

    @pytest.mark.parametrize("graphs", ["", " --disable-cuda-graph"], ids=["graphs", "eager"])
    @pytest.mark.parametrize("ranks", [1, 2])
    def test_in_bfloat16(self, subject, shared_gpu, ranks, graphs):
        subject.check(f"--tp {ranks}{graphs}", shared_gpu)
