"""The examples in the README, the manual and the docstrings run."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgauss as jg
from jaxgauss import plot
from jaxgauss.__main__ import main

ROOT = Path(__file__).parents[1]
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text("utf-8")
]
MODULES = [importlib.import_module(found.name) for found in pkgutil.walk_packages(jg.__path__, "jaxgauss.")]

pytestmark = [pytest.mark.as_a_user, pytest.mark.parametrize("dtype", [np.float32])]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(dtype, page):
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)), {})


@pytest.mark.parametrize(
    "module", [m for m in MODULES if ">>>" in Path(m.__file__).read_text("utf-8")], ids=lambda m: m.__name__
)
def test_docstrings(dtype, module):
    names = {"jax": jax, "jnp": jnp, "np": np, "jg": jg}
    result = doctest.testmod(module, extraglobs=names, optionflags=doctest.ELLIPSIS)
    assert result.attempted and not result.failed


def test_the_reference_has_every_public_name(dtype):
    listed = set(re.findall(r"^::: jaxgauss\.(\S+)", (ROOT / "docs/reference.md").read_text("utf-8"), re.MULTILINE))
    assert {*jg.__all__, *(f"plot.{name}" for name in plot.__all__)} <= listed


def test_the_demonstration_learns_the_truth(dtype, capsys):
    main()
    printed = capsys.readouterr().out
    rows = np.array(re.findall(r"^ +\d+ +(\S+) +(\S+) \+- (\S+)", printed, re.MULTILINE), float)
    assert len(rows) == 8 and (np.abs(rows[:, 0] - rows[:, 1]) < 3 * rows[:, 2]).all()
    assert 94 < float(re.search(r"hold (\S+)%", printed)[1]) < 96
