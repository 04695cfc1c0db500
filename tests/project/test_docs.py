"""The manual's snippets run, and its links lead somewhere. CI itself runs the install commands."""

import importlib.util
import re
import shlex

import pytest
import scipy.sparse as sp

from sparsenn._cli import sweep
from sparsenn._cli.main import main
from sparsenn._planning import costs
from sparsenn._tools import calibrate
from support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
OPTIONAL = (
    "torch",
    "torch_geometric",
    "onnx",
    "huggingface_hub",
    "dask",
    "autograd",
    "transformers",
    "sentence_transformers",
)
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def snippets(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.S)


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page, "python")], ids=lambda page: page.name)
def test_python_snippets(page):
    namespace = {}
    missing = set()
    for code in snippets(page, "python"):
        needed = [name for name in OPTIONAL if re.search(rf"(import .*|from )\b{name}\b", code)]
        absent = {name for name in needed if not importlib.util.find_spec(name)}
        if not absent:
            exec(code, namespace)
        missing |= absent
    if missing:
        pytest.skip(f"some snippets need {', '.join(sorted(missing))}")
    assert "sparsenn" in namespace


COMMANDS = [
    line
    for page in PAGES
    for code in snippets(page, "sh")
    for line in code.splitlines()
    if line.startswith("sparsenn ")
]


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_commands(command, tmp_path, monkeypatch):
    if "--plot" in command:
        pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SPARSENN_CONFIG_DIR", str(tmp_path))
    monkeypatch.setattr(costs, "_in_use", {})
    monkeypatch.setattr(sweep, "_POINT_SECONDS", 1e-4)
    monkeypatch.setattr(calibrate, "BUDGET_SECONDS", 1e-3)
    sp.save_npz("activations.npz", sp.eye_array(50))
    assert main(shlex.split(command)[1:]) == 0


@every_page
def test_links(page):
    for target, heading in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", page.read_text("utf-8")):
        assert (page.parent / target).exists()
        if heading:
            titles = re.findall(r"^#+ (.*)", (page.parent / target).read_text("utf-8").lower(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
