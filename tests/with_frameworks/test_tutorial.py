"""docs/tutorial.md, as a reader follows it: its commands, its edits and what they print."""

import re

from tests import docs
from tests.helpers import run_cli

PAGE = (docs.ROOT / "docs/tutorial.md").read_text()
#: What a shown line promises, without the numbers that another processor may round otherwise.
VERDICT = re.compile(r"^smhook: (?:warning: .*|No findings)", re.MULTILINE)


def side(diff, sign):
    return "".join(line[1:] for line in diff.splitlines(keepends=True) if line[0] == sign)


def test_the_tutorial_leads_from_two_findings_to_none(tmp_path):
    script = tmp_path / "train.py"
    script.write_text((docs.ROOT / "examples/tutorial.py").read_text())
    printed, verdicts = "", []
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE):
        if language == "py":
            assert block in script.read_text()
        elif language == "diff":
            assert side(block, "-") in script.read_text()
            script.write_text(script.read_text().replace(side(block, "-"), side(block, "+")))
        elif language == "sh":
            result = run_cli(*block.split()[1:], cwd=tmp_path)
            printed = result.stdout + result.stderr
            assert result.returncode == 0, printed
        else:
            assert VERDICT.findall(printed) == VERDICT.findall(block), printed
            verdicts += VERDICT.findall(block)
    assert len(verdicts) == 3
