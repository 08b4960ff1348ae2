from pathlib import Path

import pytest

from tests.format import fuzzing

FINDINGS = sorted((Path(__file__).parent / "fuzz_findings").iterdir())


@pytest.mark.parametrize("finding", FINDINGS, ids=lambda path: path.name)
def test_what_fuzzing_found_raises_only_smhooks_own_errors(finding):
    fuzzing.check(finding.read_bytes())


def test_the_seeds_reach_every_target():
    for seed in fuzzing.seeds():
        fuzzing.check(seed)
    assert {seed[0] for seed in fuzzing.seeds()} == set(range(6))
