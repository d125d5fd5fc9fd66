"""Notes what each module does while the fork server imports it: what it imports in turn, and how it
depends on its surroundings. import_replay.py needs that to hand the module to a replica.

This imports only what is built into the interpreter, since it is there to watch all else.
"""

import atexit
import builtins
import os
import site
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import FrameType, ModuleType
    from typing import Any

# These load native libraries, which may read any variable without our seeing it.
NATIVE = ("numpy", "torch")
# Not the user's own, even where they are a source tree.
_KNOWN = ("functorch", "stayline", "torch", "torchgen")


class Record:
    """The keys are modules' names."""

    def __init__(self) -> None:
        self.before = set(sys.modules)
        self.imports: dict[str, set[str]] = {}
        # The top-level names that it has searched the path for, and the file found for each.
        self.searches: dict[str, set[str]] = {}
        self.origins: dict[str, str | None] = {}
        # The environment that a NATIVE module has met.
        self.environments: dict[str, dict[str, str]] = {}
        # In their order: a module, whether it wrote or only read, the variable and its value.
        self.accesses: list[tuple[str, bool, str, str | None]] = []
        self.exit_handlers: list[tuple[str, Callable[[], object]]] = []


class Recorder:
    """Records from its making until `stop`. It is a finder on sys.meta_path."""

    def __init__(self) -> None:
        self.record = Record()
        # Variables to set, or for None to unset, just before a module is imported.
        self.settings: dict[str, dict[str, str | None]] = {}
        self._own_folder = sys.path[0]
        standard = os.path.dirname(os.__file__)
        # The entries of the path that hold installed packages, and not the user's modules.
        self.installed = [
            folder
            for folder in sys.path
            if folder in (standard, *site.getsitepackages())
            or folder.endswith("/lib-dynload")
            or (os.path.isdir(folder) and any(n.endswith(".dist-info") for n in os.listdir(folder)))
        ]
        self._on = True
        self._import, self._register = builtins.__import__, atexit.register
        self._environ_class = type(os.environ)
        builtins.__import__ = self._note_import  # type: ignore[assignment]
        atexit.register = self._note_exit_handler  # type: ignore[assignment]
        os.environ.__class__ = self._watched_environ()
        sys.meta_path.insert(0, self)

    def stop(self) -> None:
        """A module may have kept one of the hooks, so each passes its calls on from now on."""
        self._on = False
        builtins.__import__, atexit.register = self._import, self._register
        os.environ.__class__ = self._environ_class
        sys.meta_path.remove(self)

    def set_variables(self, variables: "dict[str, str | None]") -> None:
        """Unrecorded."""
        self._on = False
        for name, value in variables.items():
            set_variable(name, value)
        self._on = True

    def find_spec(
        self, name: str, path: "Sequence[str] | None", target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        record, importer = self.record, self._running()
        if path is None and (spec is None or spec.origin not in ("built-in", "frozen")):
            record.searches.setdefault(importer, set()).add(name)
            record.origins[name] = None if spec is None else spec.origin
        # As against importlib.util.find_spec, which only looks.
        if spec is not None and sys._getframe(2).f_code.co_name == "_find_and_load_unlocked":
            if path is None and name not in _KNOWN:
                self._check_installed(spec)
            record.imports.setdefault(importer, set()).add(name)
            record.imports.setdefault(name, set())
            self.set_variables(self.settings.get(name, {}))
            if name in NATIVE:
                record.environments[name] = os.environ.copy()
        return spec

    def _check_installed(self, spec: "ModuleSpec") -> None:
        if spec.origin is None or not spec.has_location:
            return
        folder = os.path.dirname(spec.origin)
        if spec.submodule_search_locations is not None:
            folder = os.path.dirname(folder)
        if folder != self._own_folder and folder not in self.installed:
            sys.exit(f"PyTorch would import {spec.origin}, which is not an installed module")

    def _running(self) -> str:
        """The module whose body is being run, or "" for the server itself."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            if frame.f_code.co_name == "<module>":
                name = getattr(frame.f_globals.get("__spec__"), "name", "")
                if name and name in self.record.imports:
                    return name
            frame = frame.f_back
        return ""

    def _note_import(
        self,
        name: str,
        globals: "dict[str, Any] | None" = None,
        locals: "dict[str, Any] | None" = None,
        fromlist: "Sequence[str] | None" = (),
        level: int = 0,
    ) -> "ModuleType":
        module = self._import(name, globals, locals, fromlist or (), level)
        if self._on:
            if level > 0 and globals is not None:
                package = (globals.get("__package__") or "").rsplit(".", level - 1)[0]
                name = f"{package}.{name}" if name else package
            names = (name, *(f"{name}.{item}" for item in fromlist or ()))
            imports = self.record.imports.setdefault(self._running(), set())
            imports.update(filter(sys.modules.__contains__, names))
        return module

    def _note_exit_handler(
        self, function: "Callable[..., object]", /, *args: object, **kwargs: object
    ) -> "Callable[..., object]":
        if not self._on:
            return self._register(function, *args, **kwargs)
        # Not the running module: `weakref` registers once, for whoever happens to need it first.
        owner = sys._getframe(1).f_globals["__name__"]
        handler = (lambda: function(*args, **kwargs)) if args or kwargs else function
        self.record.exit_handlers.append((owner, handler))
        return function

    def _note_access(self, writes: bool, name: str, value: "str | None") -> None:
        if self._on:
            self.record.accesses.append((self._running(), writes, name, value))

    def _watched_environ(self) -> "type[Any]":
        note = self._note_access
        base: Any = self._environ_class

        class Watched(base):  # type: ignore[misc]
            def __getitem__(self, name: str) -> "Any":
                value = self._data.get(os.fsencode(name))
                note(False, name, None if value is None else os.fsdecode(value))
                return super().__getitem__(name)

            def __setitem__(self, name: str, value: str) -> None:
                super().__setitem__(name, value)
                note(True, name, value)

            def __delitem__(self, name: str) -> None:
                super().__delitem__(name)
                note(True, name, None)

            # To go through all variables is not to depend on each.
            def copy(self) -> dict[str, str]:
                return {os.fsdecode(name): os.fsdecode(value) for name, value in self._data.items()}

            def items(self) -> "Any":
                return self.copy().items()

        return Watched


def set_variable(name: str, value: "str | None") -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
