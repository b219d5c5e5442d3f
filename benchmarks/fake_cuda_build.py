"""Letting a CPU build of torch hold fake CUDA tensors. Import this before torch."""

import ctypes
import importlib.util
import subprocess
import tempfile
from pathlib import Path


def install() -> None:
    """Compile `fake_cuda.cpp` with g++ and load it. A CUDA build of torch needs nothing."""
    spec = importlib.util.find_spec("torch")
    assert spec is not None and spec.origin is not None
    libraries = Path(spec.origin).with_name("lib")
    if (libraries / "libtorch_cuda.so").exists():
        return
    with tempfile.TemporaryDirectory() as scratch:
        library = Path(scratch, "fake_cuda.so")
        source = Path(__file__).with_name("fake_cuda.cpp")
        paths = [f"-I{libraries.with_name('include')}", f"-L{libraries}", f"-Wl,-rpath,{libraries}"]
        command = ["g++", "-std=c++20", "-shared", "-fPIC", *paths, str(source)]
        subprocess.run([*command, "-o", str(library), "-lc10", "-ltorch_cpu"], check=True)
        loaded = ctypes.CDLL(str(library))
    import torch  # noqa: F401

    loaded.install_device_guard()


install()
