"""The demo, the import, memory on the CPU, and the private names that the library leans on."""

import ast
import importlib
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from flexattn import __main__ as demo

ROOT = Path(__file__).parents[1]


def test_demo(capsys):
    demo.main()
    (row,) = (line.split() for line in capsys.readouterr().out.splitlines() if line.startswith("TORCH"))
    assert len(row) == 7 and all(0 < float(error) < 1e-2 for error in row[1:6])


def test_importing_compiles_nothing(tmp_path):
    caches = dict.fromkeys(("FLEXATTN_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"), str(tmp_path))
    script = "import sys, flexattn; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True, cwd=ROOT, env=os.environ | caches)
    assert not re.findall(r"flexattn\.templates\.(?:hopper|triton|decoding)|flexattn_generated", modules)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_32k_tokens_with_a_window_take_under_2_gb_on_the_cpu():
    script = """
import torch, flexattn
q, k, v = (torch.randn(1, 4, 32768, 64, requires_grad=True) for _ in range(3))
mask = flexattn.create_block_mask(lambda b, h, q, kv: (q >= kv) & (q - kv <= 1024), None, None, 32768, 32768, "cpu")
flexattn.flex_attention(q, k, v, block_mask=mask).sum().backward()
assert abs(v.grad.mean() - 1) < 1e-4
print(open("/proc/self/status").read())
"""
    status = subprocess.check_output([sys.executable, "-c", script], text=True, cwd=ROOT)
    assert int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) * 1024 < 2e9


def private_names():
    """The imports of `torch_private`, and the attributes that it takes from them."""
    tree = ast.parse((ROOT / "flexattn/torch_private.py").read_text())
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and node.module.startswith("torch"))
    known = {"torch": "torch"} | {n.asname or n.name: f"{node.module}.{n.name}" for node in imports for n in node.names}
    paths = (ast.unparse(node).partition(".") for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    return sorted({*known.values(), *(f"{known[root]}.{rest}" for root, _, rest in paths if root in known)})


@pytest.mark.parametrize("name", private_names())
def test_private_name_is_still_there(name):
    if "._cuda_" in name and not torch.backends.cuda.is_built():
        pytest.skip("only a build for GPUs has it, or needs it")
    found = torch
    for part in name.split(".")[1:]:
        if inspect.ismodule(found) and not hasattr(found, part):
            importlib.import_module(f"{found.__name__}.{part}")
        assert hasattr(found, part), f"{part} has moved"
        found = getattr(found, part)


def test_private_names_stay_in_their_modules():
    private = re.compile(r"\b(torch|triton)(\.\w+)*\.(_[a-zA-Z]|experimental\.gluon)")
    sources = (path for path in (ROOT / "flexattn").rglob("*.py") if not path.stem.endswith("_private"))
    assert not [path.name for path in sources if private.search(path.read_text())]
