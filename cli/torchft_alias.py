"""Makes `import torchft` give Stayline. `stayline run --as_torchft` makes this sitecustomize.

It is a finder, and not a package on that path, because a script's own folder comes first there, and
torchft's examples lie beside torchft's source.
"""

import os
import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType


class _Torchft(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name == "torchft" else None

    def exec_module(self, module: ModuleType) -> None:
        import_module("stayline._as_torchft").fill(module)


sys.meta_path.insert(0, _Torchft())

# The one that this has stood in front of. If there is none, `site` expects just that error.
sys.path.remove(os.path.dirname(__file__))
del sys.modules[__name__]
__import__(__name__)
