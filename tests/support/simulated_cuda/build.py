"""Compiles the device's C++ half, once for each version of it and each installation of torch."""

import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent


def build_library():
    torch_folder = Path(importlib.util.find_spec("torch").origin).resolve().parent
    digest = hashlib.sha256(f"{torch_folder} {importlib.metadata.version('torch')}".encode())
    for source in sorted([Path(__file__).resolve(), *HERE.glob("*.cpp"), *HERE.glob("*.h")]):
        digest.update(source.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hivetrain-tests"
    library = cache / f"simulated-cuda-{digest.hexdigest()[:16]}.so"
    if not library.exists():
        cache.mkdir(parents=True, exist_ok=True)
        # Renamed into place, since another process may be building or loading it.
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            _compile(torch_folder, Path(scratch) / library.name)
            os.replace(Path(scratch) / library.name, library)
    return library


def _compile(torch_folder, library):
    import torch

    if shutil.which("g++") is None:
        sys.exit("error: the simulated CUDA device needs g++; install it, as in: apt install g++")
    print(f"Compiling the simulated CUDA device for torch {torch.__version__}", file=sys.stderr)
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    command = ["g++", "-std=c++20", "-shared", "-fPIC", abi, "-isystem", torch_folder / "include", HERE / "kernels.cpp"]
    # libtorch loads torch's own CUDA backend, if it has one. That must come first, for ours to replace it.
    command += ["-L", torch_folder / "lib", "-Wl,--no-as-needed", "-ltorch", "-ltorch_cpu", "-lc10"]
    subprocess.run([*command, f"-Wl,-rpath,{torch_folder / 'lib'}", "-o", library], check=True)
