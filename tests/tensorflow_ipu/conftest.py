import importlib.util

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("tensorflow") else ["test_*.py"]


@pytest.fixture(autouse=True)
def one_plain_ipu():
    from tf_helpers import configure

    configure()
