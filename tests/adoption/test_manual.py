"""Runs the code blocks of the README and the manual, the notebooks, and installs outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile

import nbclient
import nbformat
import pytest

from tests.test_api_reference import PAGES, ROOT

GPU_ONLY = "# Needs a GPU\n"


def blocks_of(page, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    assert {kind for kind, _ in found} <= {"python", "sh", ""}, "a block without a language is a diagram"
    return [code for kind, code in found if kind == language]


def programs():
    """Each page's Python, and again with the blocks for a GPU if it has any."""
    for page in PAGES:
        blocks = blocks_of(page, "python")
        anywhere = [block for block in blocks if not block.startswith(GPU_ONLY)]
        if anywhere:
            yield pytest.param(page, "\n".join(anywhere), id=page.name)
        if anywhere != blocks:
            yield pytest.param(page, "\n".join(blocks), id=f"{page.name}-gpu", marks=pytest.mark.gpu)


def run(command, folder, environment=None):
    done = subprocess.run(["bash", "-ec", command], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(("page", "program"), list(programs()))
def test_python_blocks(page, program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    launch = re.search(r"`torchrun (.* (\w+\.py))`", page.read_text())
    if launch is None:
        exec(compile(program, page.name, "exec"), {"__name__": "__main__"})
        return
    (tmp_path / launch[2]).write_text(program)
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PET_LOCAL_ADDR": "127.0.0.1"}
    run(f"'{sys.executable}' -m torch.distributed.run {launch[1]}", tmp_path, loopback)


@pytest.mark.parametrize("name", ["masks", "numerics", "inside"])
def test_notebook(name, tmp_path):
    notebook = nbformat.read(ROOT / f"docs/notebooks/{name}.ipynb", 4)
    stored = [len(cell.get("outputs", ())) for cell in notebook.cells]
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    shown = [[out for out in cell.get("outputs", ()) if out.get("name") != "stderr"] for cell in notebook.cells]
    assert [bool(outputs) for outputs in shown] == [bool(count) for count in stored]


@pytest.fixture
def clone(tmp_path):
    """The source as it stands, with nothing that was built from it."""
    built = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    return shutil.copytree(ROOT, tmp_path / "clone", ignore=built)


@pytest.fixture
def newcomer(tmp_path):
    """The variables of a new virtual environment, which has this one's packages but not flexattn."""
    folder = tmp_path / "venv"
    venv.create(folder, with_pip=True, symlinks=True)
    (next(folder.glob("lib/*/site-packages")) / "shared.pth").write_text(sysconfig.get_path("purelib"))
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST", "PYTHON", "MAKE"))}
    environment = inherited | {"PATH": f"{folder}/bin:{os.environ['PATH']}", "VENV": str(folder)}
    run("! python -c 'import flexattn'", tmp_path, environment)
    return environment


def assert_installed_and_runs(folder, environment):
    place = run("python -c 'import flexattn; print(flexattn.__path__[0])'", folder, environment).strip()
    assert place.startswith(environment["VENV"]) and os.path.exists(f"{place}/py.typed")
    assert re.search(r"^TORCH( +\d\.\de-\d\d){5}", run("python -m flexattn", folder, environment), re.MULTILINE)


def test_installed_from_a_wheel(clone, newcomer, tmp_path):
    run("pip wheel --no-deps ./clone && pip install flexattn-*.whl", tmp_path, newcomer)
    shipped = {name for name in zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist() if ".dist-info" not in name}
    assert shipped == {"flexattn/py.typed", *(str(path.relative_to(clone)) for path in clone.glob("flexattn/**/*.py"))}
    shutil.rmtree(clone)
    assert_installed_and_runs(tmp_path, newcomer)


def test_installed_from_a_git_url(clone, newcomer, tmp_path):
    author = "-c user.name=test -c user.email=test@localhost"
    run(
        f"git init -q && git add . && git {author} commit -qm source && pip install 'git+file://{clone}'",
        clone,
        newcomer,
    )
    shutil.rmtree(clone)
    assert_installed_and_runs(tmp_path, newcomer)


def shell_blocks():
    for page in PAGES:
        for number, block in enumerate(blocks_of(page, "sh")):
            marks = [pytest.mark.gpu] if block.startswith(GPU_ONLY) else []
            yield pytest.param(block, id=f"{page.name}-{number}", marks=marks)


@pytest.mark.parametrize("block", list(shell_blocks()))
def test_shell_block(block, clone, newcomer):
    """`make test` gets the environment as it is, and two tests, and the example three steps."""
    short = {"PYTEST_ADDOPTS": "-k 'test_demo or (test_a_part_gives and False)'", "WORKERS": "0"}
    block = block.replace("train_gpt.py", "train_gpt.py --steps 3")
    assert run(f'touch "$VENV/ready"\n{block}', clone, newcomer | short)
