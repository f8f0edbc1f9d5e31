import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def _own_cache_and_no_network(tmp_path_factory):
    os.environ.update(MESHWRIGHT_CACHE=str(tmp_path_factory.mktemp("cache")), HF_HUB_OFFLINE="1")
