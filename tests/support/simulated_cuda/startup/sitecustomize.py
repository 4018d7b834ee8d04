"""Python imports this as it starts. It adds the simulated device just before torch is first imported."""

import ctypes
import importlib
import importlib.machinery
import os
import sys

from tests.support.simulated_cuda import LIBRARY_VARIABLE


class _TorchFinder:
    """Waits for that import, so that programs can set torch's variables first, and others start quickly."""

    def find_spec(self, name, *_):
        if name != "torch":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name)
        import_torch = spec.loader.exec_module

        def import_with_device(module):
            # Torch asks only once whether it has a CUDA backend, so the library goes first.
            ctypes.CDLL(os.environ[LIBRARY_VARIABLE])
            import_torch(module)
            importlib.import_module("tests.support.simulated_cuda.api")
            importlib.import_module("tests.support.simulated_cuda.arithmetic")

        spec.loader.exec_module = import_with_device
        return spec


sys.meta_path.insert(0, _TorchFinder())
