"""The tests of stores use `file://` URLs, or under `make test-s3` a SeaweedFS server."""

import os
import uuid

import pytest

from meshwright.runtime.urls import Url
from tests.stores.server import BUCKET, Server


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    if not (weed := os.environ.get("MESHWRIGHT_TEST_WEED")):
        yield None
        return
    started = Server(weed, tmp_path_factory.mktemp("seaweedfs"))
    os.environ.update(started.env)
    started.start()
    yield started
    started.stop()


@pytest.fixture
def store(server, tmp_path):
    return Url(f"s3://{BUCKET}/{uuid.uuid4().hex}" if server else f"file://{tmp_path}/store")
