"""AOTInductor packages."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import flexattn
from flexattn.compiler.target import has_triton
from tests.adoption import deployed
from tests.judge import TOLERANCE, assert_near

ROOT = Path(__file__).parents[2]

RUN_ALONE = """
import sys
sys.modules["flexattn"] = None  # importing it raises
import torch, torch._inductor.codecache
model = torch._inductor.aoti_load_package("model.pt2")
torch.save([model(*inputs) for inputs in torch.load("inputs.pt")], "results.pt")
"""


def assert_right(results, inputs):
    for got, want in zip(results, deployed.Deployed()(*inputs, library=flexattn.reference), strict=True):
        assert_near(got, want, TOLERANCE[got.dtype], 0, "out")


@pytest.mark.gpu
def test_a_package_runs_without_the_library(tmp_path):
    cases = [deployed.inputs(length, "cuda", torch.bfloat16) for length in (300, 130, 1024)]
    deployed.package(cases[0], tmp_path / "model.pt2")
    torch.save(cases, tmp_path / "inputs.pt")
    subprocess.run([sys.executable, "-c", RUN_ALONE], cwd=tmp_path, check=True)
    for results, inputs in zip(torch.load(tmp_path / "results.pt"), cases, strict=True):
        assert_right(results, inputs)
    for place, spoil, message in ((3, lambda ids: ids + 10**4, "out of range"), (6, torch.flipud, "never decrease")):
        torch.save([(*cases[0][:place], spoil(cases[0][place]), *cases[0][place + 1 :])], tmp_path / "inputs.pt")
        run = subprocess.run([sys.executable, "-c", RUN_ALONE], cwd=tmp_path, capture_output=True, text=True)
        assert run.returncode and re.search(f"flexattn: .*{message}", run.stdout + run.stderr), run.stderr[-3000:]


@pytest.mark.skipif(not has_triton(), reason="compiles Triton kernels")
def test_a_package_for_a_hopper_card_holds_its_kernels_and_calls_no_operator():
    command = [sys.executable, "-m", "tests.adoption.package_offline"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert len(set(re.findall(r"call_flexattn_attention_forward_\d+", run.stdout))) == 3
    assert "proxy_executor_call" not in run.stdout
    for array in set(re.findall(r"int_array_\d+", run.stdout)):
        assert re.search(rf"(int64_t \*?)?{array}\b", run.stdout)[1], f"{array} is used before its declaration"
    assert "HOPPER cannot be compiled into an AOTInductor package" in run.stderr and "will call" not in run.stderr


def test_a_package_that_could_not_run_is_refused(tmp_path):
    with pytest.raises(
        ValueError, match="cannot package flexattn::classify_blocks: a package holds only calls on a GPU"
    ):
        deployed.package(deployed.inputs(300, "cpu", torch.float32), tmp_path / "model.pt2")


class WithEveryKindOfOperand(torch.nn.Module):
    def forward(self, q, bias, library=flexattn):
        score_mod, window = lambda s, b, h, q, kv: 1.5 * s + bias[kv], flexattn.masks.sliding_window(9)
        return library.flex_attention(q, q, q, score_mod, mask_mod=window)


def test_a_package_that_calls_an_operator_says_so(tmp_path):
    model, inputs = WithEveryKindOfOperand(), (torch.randn(1, 2, 40, 16), torch.randn(40))
    flexattn.errors._warn.cache_clear()
    with pytest.warns(flexattn.PerformanceWarning, match="will call flexattn::attention, so import flexattn"):
        program = torch.export.export(model, inputs)
        path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
    got = torch._inductor.aoti_load_package(path)(*inputs)
    assert_near(got, model(*inputs, library=flexattn.reference), TOLERANCE[torch.float32], 0, "out")
