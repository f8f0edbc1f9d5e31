import os

import pytest

# The models are tiny, and on a busy machine idle threads spin for far longer than the work takes.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session", autouse=True)
def _own_cache_and_no_network(tmp_path_factory):
    os.environ.update(MESHWRIGHT_CACHE=str(tmp_path_factory.mktemp("cache")), HF_HUB_OFFLINE="1")
