"""Hands the fork server's modules to a replica as its program imports them.

The program starts with only those in sys.modules that a cold start has. What it does before it
imports a module may change what that import would do: it may set a variable that the module reads,
or put a file of the same name on the path. So each import is compared with the record of the
server's, and if they differ the replica has to start again, cold.
"""

import _imp
import atexit
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from import_record import Record, set_variable

# Prefixes of variables that differ among replicas, and that native code does not read at import.
_READ_LATER = (
    *("CUDA_VISIBLE_DEVICES", "NCCL_", "STAYLINE_", "REPLICA_GROUP_ID", "NUM_REPLICA_GROUPS"),
    *("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK", "MASTER_", "TORCHELASTIC_"),
    *("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE"),
)

# For each module, the variables as the program has them where the server had them otherwise.
Settings = dict[str, dict[str, str | None]]


class Replay:
    """A finder for sys.meta_path.

    `on_difference` gets the reason, and the settings under which a server would do, if any would.
    If it returns, the program gets the modules all the same."""

    def __init__(
        self, record: Record, installed: list[str], on_difference: Callable[[str, Settings], None]
    ) -> None:
        self._record, self._installed, self._on_difference = record, installed, on_difference
        self._cpus = os.sched_getaffinity(0)
        self._modules: dict[str, ModuleType] = {}
        self._hidden: set[str] = set()
        self._attributes: set[str] = set()  # Those that are hidden from their packages too.

    def install(self) -> None:
        """Hides the recorded modules until they are imported."""
        record = self._record
        for name in sys.modules.keys() - record.before:
            # A module that was never searched for has been put there by a package above it.
            owner = name
            while owner and owner not in record.imports:
                owner = owner.rpartition(".")[0]
            if owner and owner not in record.before:
                record.imports[owner].add(name)
                self._modules[name] = sys.modules[name]
        for name, module in self._modules.items():
            package, _, attribute = name.rpartition(".")
            members = getattr(sys.modules.get(package), "__dict__", {})
            # PyTorch's later modules hook into its earlier ones, and count on being found there.
            if members.get(attribute) is module and not name.startswith("torch."):
                del members[attribute]
                self._attributes.add(name)
        self._hidden = set(self._modules)
        for name in self._hidden:
            del sys.modules[name]
        sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._hidden:
            return None
        # Nothing here may import, as copy.copy does.
        spec = ModuleSpec(name, None)
        vars(spec).update(vars(getattr(self._modules[name], "__spec__", None) or spec))
        spec.name, spec.loader = name, _Loader(self, spec.loader)  # type: ignore[assignment]
        return spec

    def reveal(self, name: str) -> ModuleType:
        """Does what is left of importing this module, and all that it imports."""
        _imp.acquire_lock()
        try:
            names = self._closure(name)
            self._compare(name, names)
            for module, writes, variable, value in self._record.accesses:
                if writes and module in names:
                    set_variable(variable, value)
            for module, handler in self._record.exit_handlers:
                if module in names:
                    atexit.register(handler)
            sys.modules.update({module: self._modules[module] for module in names & self._hidden})
            for module in names & self._attributes:
                package, _, attribute = module.rpartition(".")
                setattr(sys.modules[package], attribute, self._modules[module])
            self._hidden -= names
        finally:
            _imp.release_lock()
        sys.modules[name] = self._modules[name]
        return self._modules[name]

    def _closure(self, name: str) -> set[str]:
        """The hidden modules that importing this one leads to, and those that fail to import."""
        found: set[str] = set()
        new = {name}
        while new := {n for n in new - found if n in self._hidden or self._has_failed(n)}:
            found |= new
            packages = {module.rpartition(".")[0] for module in new}
            new = packages.union(*(self._record.imports.get(module, ()) for module in new))
        return found

    def _has_failed(self, name: str) -> bool:
        known = name in self._modules or name in self._record.before
        return bool(name) and not known and name in self._record.imports

    def _compare(self, name: str, names: set[str]) -> None:
        if other := self._replaced(names) or self._shadowed(name, names):
            self._on_difference(f"the program has its own module {other}", {})
        elif names & self._record.environments.keys() and os.sched_getaffinity(0) != self._cpus:
            self._on_difference(f"the program chooses its CPUs before it imports {name}", {})
        elif settings := self._settings(names):
            variables = ", ".join(sorted(set().union(*settings.values())))
            self._on_difference(f"{variables} changes before {name} is imported", settings)

    def _replaced(self, names: set[str]) -> str | None:
        for name in names & self._hidden & sys.modules.keys():
            if not isinstance(getattr(sys.modules[name], "__loader__", None), _Loader):
                return name
        return None

    def _shadowed(self, name: str, names: set[str]) -> str | None:
        origins = self._record.origins
        searched = names.union({name}, *(self._record.searches.get(n, ()) for n in names))
        # As a rule the installed packages are as they were, and few other folders need a look.
        intact = [folder for folder in sys.path if folder in self._installed] == self._installed
        others = [folder for folder in sys.path if folder not in self._installed]
        for top in searched & origins.keys():
            if top not in self._hidden and top in self._modules:
                continue
            if not intact or PathFinder.find_spec(top, others):
                spec = PathFinder.find_spec(top)
                if (spec and spec.origin) != origins[top]:
                    return top
        return None

    def _settings(self, names: set[str]) -> Settings:
        settings: Settings = {}
        native = names & self._record.environments.keys()
        accesses = [access for access in self._record.accesses if access[0] in names]
        written = set()
        for module, writes, variable, value in accesses:
            if writes:
                written.add(variable)
            elif variable not in written and os.environ.get(variable) != value:
                settings.setdefault(module, {})[variable] = os.environ.get(variable)
        for module in native:
            for variable, _ in self._record.environments[module].items() ^ os.environ.items():
                if not variable.startswith(_READ_LATER):
                    settings.setdefault(module, {})[variable] = os.environ.get(variable)
        return settings


class _Loader:
    """In all else it is the module's own loader, for a program that only looks for the module."""

    def __init__(self, replay: Replay, loader: object) -> None:
        self._replay, self._loader = replay, loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        # `import` takes what it finds in sys.modules, but one who loads by hand keeps this.
        vars(module).update(vars(self._replay.reveal(module.__name__)))
