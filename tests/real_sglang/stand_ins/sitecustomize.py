"""Let SGLang import the packages that have no build for this torch, and that text never calls."""

import importlib.abc
import importlib.machinery
import sys
from unittest import mock

ABSENT = ("torchvision", "sgl_kernel")


class Blanks(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, _path, _target=None):
        if name.partition(".")[0] in ABSENT:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        def blank(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return mock.MagicMock(name=f"{module.__name__}.{name}")

        module.__getattr__, module.__version__ = blank, "0.29.2"


sys.meta_path.append(Blanks())
