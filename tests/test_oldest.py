"""`ci/oldest` proves the ranges in pyproject.toml only while its pins are their lower ends."""

import re

from tests.jobs import ROOT


def test_every_lower_bound_is_pinned():
    declared = re.findall(r'"(\w+)>=([\d.]+)', (ROOT / "pyproject.toml").read_text())
    pins = (ROOT / "ci/requirements/oldest.txt").read_text()
    # These need a later Python, and `ci/jax` runs on their lower ends.
    for_jax = (ROOT / "ci/requirements/jax.txt").read_text()
    pins += "".join(re.findall(r"^(?:jax|optax)==.+\n", for_jax, re.MULTILINE))
    pinned = dict(re.findall(r"^(\w+)(?:-cpu)?==(.+)", pins, re.MULTILINE))
    bounds = {name: version for name, version in declared if name != "hatchling"}
    assert bounds.keys() == pinned.keys()
    assert [x for x in bounds if not f"{pinned[x]}.".startswith(f"{bounds[x]}.")] == []
