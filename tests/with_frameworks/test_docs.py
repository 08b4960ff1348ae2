import pytest

from tests import docs

SCRIPTS = docs.scripts(with_mxnet=False)


@pytest.mark.parametrize("page", SCRIPTS)
def test_the_snippets_run(page, tmp_path):
    docs.assert_runs(SCRIPTS[page], tmp_path)
