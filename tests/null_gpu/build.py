"""Compiles library/ against the headers that come with this Python's CUDA build of torch."""

import hashlib
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

SOURCES = Path(__file__).with_name("library")
PACKAGES = Path(sysconfig.get_path("purelib"))
# CUDA's runtime package lacks the compiler's headers (crt/), and Triton has them.
HEADERS = [PACKAGES / path / "include" for path in ("nvidia/cu13", "nvidia/nccl", "triton/backends/nvidia")]


def build():
    """The folder that holds the library. It is built again when its sources or torch change."""
    if not all(path.is_dir() for path in HEADERS):
        sys.exit("The null GPU needs a build of torch for CUDA 13. `make test-null-gpu` installs one.")
    inputs = [*sorted(SOURCES.iterdir()), Path(__file__), PACKAGES / "torch/version.py"]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()[:12]
    folder = Path(sys.prefix, f"null-gpu-{digest}")
    if not folder.exists():
        draft = Path(tempfile.mkdtemp(dir=sys.prefix))
        _compile(draft)
        _register_with_torch(draft)
        draft.rename(folder)
    return folder


def _compile(folder):
    def run(*command):
        return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout

    includes = [f"-isystem{path}" for path in HEADERS]
    run("g++", "-std=c++17", "-O1", "-fPIC", "-Wall", "-c", *includes, *SOURCES.glob("*.cpp"))
    # Every other function that torch imports, or that Triton may look up, succeeds and does nothing.
    imported = run("nm", "--dynamic", "--undefined-only", *(PACKAGES / "torch/lib").glob("*.so"))
    wanted = set(re.findall(r" U ((?:__cuda|cuda[A-Z]|cu[A-Z]|nccl|cublas)\w+)", imported))
    for name in re.findall(r"CUDAAPI (cu\w+)", (HEADERS[0] / "cuda.h").read_text()):
        wanted |= {name, f"{name}_v2"}
    objects = list(folder.glob("*.o"))
    missing = sorted(wanted - set(run("nm", "--defined-only", *objects).split()))
    (folder / "rest.cpp").write_text(
        "".join(f'extern "C" int {name}() {{ return 0; }}\n' for name in missing)
    )
    run("g++", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *objects, "rest.cpp", "-o", "libcuda.so.1")
    for name in ("libcuda.so", "libnvidia-ml.so.1"):
        (folder / name).symlink_to("libcuda.so.1")


def _register_with_torch(folder):
    """torch calls the entry points of `torch.backends` as it is imported, and so in every rank."""
    (info := folder / "null_gpu-0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: null-gpu\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[torch.backends]\nnull_gpu = tests.null_gpu.compute:install\n")
