"""The manual's Python and YAML examples work as written."""

import re

import pytest

from gaitformer.configs.files import load_config
from tests.processes import ROOT


def examples(language):
    pages = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    found = [
        pytest.param(code, id=page.name)
        for page in pages
        for code in re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    ]
    assert found
    return found


@pytest.mark.parametrize("code", examples("python"))
def test_python_examples_run_and_their_assertions_hold(code):
    assert "\nassert " in code
    exec(code, {})


@pytest.mark.parametrize("text", examples("yaml"))
def test_yaml_examples_load(tmp_path, text):
    (tmp_path / "example.yaml").write_text(text)
    assert load_config(tmp_path / "example.yaml") != load_config("casiab")
