"""The manual's blocks for meshard that begin with an import are programs. Each runs on 2 ranks."""

import importlib.util
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROGRAMS = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    if code.startswith(("import ", "from ")) and "meshard" in code
]


@pytest.mark.parametrize("code", PROGRAMS)
def test_a_program_runs(start, tmp_path, monkeypatch, code):
    if "torch" in code:
        if importlib.util.find_spec("torch") is None:
            pytest.skip("it needs PyTorch")
        if "init_process_group" in code:
            pytest.importorskip("torch", minversion="2.14")
    monkeypatch.chdir(tmp_path)
    start(code).succeed()
