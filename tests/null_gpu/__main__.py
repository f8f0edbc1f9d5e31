"""`python -m tests.null_gpu ARGUMENTS...` runs `python ARGUMENTS...` on the null GPU. See README.md."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.null_gpu.build import build

ROOT = Path(__file__).parents[2]


def main():
    folder = build()
    with tempfile.TemporaryDirectory(prefix="null-gpu-") as mail:
        env = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1", **os.environ}
        env |= {
            "LD_PRELOAD": str(folder / "libcuda.so.1"),
            "LD_LIBRARY_PATH": str(folder),
            "TRITON_LIBCUDA_PATH": str(folder),
            "PYTHONPATH": os.pathsep.join(map(str, (ROOT / "src", ROOT, folder))),
            "GLOO_SOCKET_IFNAME": "lo",
            "NULL_GPU_MAIL": mail,
        }
        command = subprocess.Popen([sys.executable, *sys.argv[1:]], env=env)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The terminal sends it to the command too.
        signal.signal(signal.SIGTERM, lambda *_: command.terminate())
        return command.wait()


sys.exit(main())
