"""A SeaweedFS server of the tests' own, with made-up credentials and no telemetry."""

import contextlib
import json
import os
import socket
import subprocess
from pathlib import Path

from tests.chaos.nodes import free_port
from tests.chaos.runs import wait_until

KEY, SECRET, BUCKET = "made-up-key", "made-up-secret-9f2c", "runs"
_PORTS = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


class Server:
    def __init__(self, weed, folder, address="127.0.0.1"):
        self._folder, self._address = Path(folder), address
        self._ports = {name: free_port() for name in _PORTS}
        identity = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
        users = {"identities": [identity | {"actions": ["Admin", "Read", "Write", "List"]}]}
        (self._folder / "users.json").write_text(json.dumps(users))
        self._command = [
            *(weed, "server", "-s3", f"-dir={folder}", f"-ip={address}", f"-ip.bind={address}"),
            *(f"-s3.config={folder}/users.json", "-master.telemetry=false", "-s3.port.iceberg=0"),
            *("-master.volumeSizeLimitMB=64", "-volume.max=100"),
            *(f"-{name}={port}" for name, port in self._ports.items()),
        ]
        self.env = {
            "AWS_ENDPOINT_URL": f"http://{address}:{self._ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "*",
            "no_proxy": "*",
        }

    def start(self):
        """Call it with `env` set. It returns once the bucket takes writes."""
        with (self._folder / "log").open("ab") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log, cwd=self._folder)
        wait_until(self._takes_writes, 90)

    def _takes_writes(self):
        import s3fs

        assert self.process.poll() is None, (self._folder / "log").read_text()[-2000:]
        with contextlib.suppress(OSError):
            socket.create_connection((self._address, self._ports["s3.port"]), 1).close()
            store = s3fs.S3FileSystem(skip_instance_cache=True)
            if not store.exists(BUCKET):
                store.mkdir(BUCKET)
            store.pipe_file(f"{BUCKET}/probe", b"1")
            return True
        return False

    def stop(self):
        self.process.kill()
        self.process.wait()
