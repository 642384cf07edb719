"""The README and docs/: their code runs, and their links lead somewhere."""

import re
import shlex

import pytest

from tests.support.process import ROOT, run, run_python

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
LOCAL = {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "PET_LOCAL_ADDR": "127.0.0.1"}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def each_page(language=None, slow=()):
    pages = [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] if page.stem in slow else [])
        for page in PAGES
        if language is None or blocks(page, language)
    ]
    return pytest.mark.parametrize("page", pages)


@each_page("python", slow={page.stem for page in PAGES} - {"README", "optimizers", "precision"})
def test_python_blocks_run_in_order(page, tmp_path):
    (script := tmp_path / "page.py").write_text("\n".join(blocks(page, "python")))
    assert run_python(script, cwd=tmp_path, env=LOCAL).returncode == 0


@pytest.mark.slow
@each_page("sh")
def test_commands_run_as_typed(page, tmp_path):
    """Make only plans its targets, whose programs have tests of their own, as installing has."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for line in "".join(blocks(page, "sh")).splitlines():
        program, *arguments = shlex.split(line, comments=True)
        if program == "make":
            assert "python" in run(["make", "--dry-run", *arguments]).stdout
        elif "pip" not in (program, *arguments[:1]) and program != "conda":
            assert run([program, *arguments], cwd=tmp_path, env=LOCAL).returncode == 0


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page()
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"
