"""Spares each Python that the tests start about a quarter of the time that torch costs it.

The garbage collector would search torch's lasting objects over and over: while they are made, and
again at exit. Whatever the program makes after importing torch is collected as usual.
"""

import gc
import sys
from importlib.machinery import PathFinder


class CollectorPause:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name not in ("torch", "torch._dynamo") or not gc.isenabled():
            return None
        if (spec := PathFinder.find_spec(name, path, target)) is None:
            return None
        execute = spec.loader.exec_module

        def execute_paused(module):
            gc.disable()
            try:
                execute(module)
            finally:
                if name == "torch":  # dynamo comes on first use, when groups and tensors exist
                    gc.freeze()
                gc.enable()

        spec.loader.exec_module = execute_paused
        return spec


sys.meta_path.insert(0, CollectorPause)
