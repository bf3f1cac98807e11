"""Reversible changes to other libraries."""

from __future__ import annotations

import contextlib
import functools
import importlib.abc
import importlib.machinery
import importlib.util
import inspect
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any

from packaging.specifiers import SpecifierSet
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

if TYPE_CHECKING:
    from xla_dash.worker.session import Session

_ABSENT = object()
Applier = Callable[["Session", Any], None]


@dataclass(frozen=True)
class Patch:
    """A change to another library's behaviour, made once `module` has been imported, or just before."""

    name: str
    reason: str
    module: str
    versions: str
    wanted: Callable[[Session], bool]
    before_import: bool
    apply: Applier

    def fits_installed_version(self) -> bool:
        package = sys.modules.get(self.module.partition(".")[0])
        version = str(getattr(package, "__version__", "")).partition("+")[0]
        return not self.versions or SpecifierSet(self.versions).contains(version, prereleases=True)


def patch(
    name: str,
    module: str,
    versions: str = "",
    when: Callable[[Session], bool] = lambda session: True,
    before_import: bool = False,
) -> Callable[[Applier], Patch]:
    """Declare a patch. The function's docstring is the reason that users see."""
    return lambda apply: Patch(
        name, " ".join(str(apply.__doc__).split()), module, versions, when, before_import, apply
    )


class _ImportWatcher(importlib.abc.MetaPathFinder):
    """Calls back around a module's import, so that a target imports what it likes, when it likes."""

    def __init__(self) -> None:
        self.before: dict[str, list[Callable[[ModuleType], None]]] = {}
        self.after: dict[str, list[Callable[[ModuleType], None]]] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self.before and name not in self.after:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later)
        spec = next(filter(None, specs), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_then_call_back(module: ModuleType) -> None:
            for callback in self.before.pop(name, []):
                callback(module)
            execute(module)
            for callback in self.after.pop(name, []):
                callback(module)

        spec.loader.exec_module = execute_then_call_back  # type: ignore[method-assign]
        return spec


class _Thread(threading.local):
    patcher: Patcher | None = None


_thread = _Thread()


class Patcher(contextlib.ExitStack[None]):
    """Makes changes, and undoes them all on `close`."""

    def __init__(self) -> None:
        super().__init__()
        self._has_thread = False
        self._update_hooks: dict[bool, list[Callable[[Any], None]]] = {False: [], True: []}
        self._watcher = _ImportWatcher()
        sys.meta_path.insert(0, self._watcher)
        self.callback(sys.meta_path.remove, self._watcher)

    def claim_thread(self) -> None:
        """On TPU v2 and v3 two replicas share a process. Each must pass through the other's changes."""
        _thread.patcher, self._has_thread = self, True
        self.callback(setattr, _thread, "patcher", None)

    def serves_this_thread(self) -> bool:
        return _thread.patcher in (self, None) or not self._has_thread

    def update_hook(self, hook: Callable[[Any], None], *, after: bool = False) -> None:
        """Call `hook(optimizer)` around every optimizer's step."""
        hooks = self._update_hooks[after]

        def call_all(optimizer: Any, *_: Any) -> None:
            if self.serves_this_thread():
                for each in hooks:
                    each(optimizer)

        if not hooks:
            register = register_optimizer_step_post_hook if after else register_optimizer_step_pre_hook
            self.enter_context(register(call_all))
        hooks.append(hook)

    def replace_code(self, function: Any, by: Any) -> None:
        """For a function that others have imported by name."""
        self.callback(setattr, function, "__code__", function.__code__)
        function.__code__ = by.__code__

    def set(self, owner: object, name: str, value: object) -> None:
        previous = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        if previous is _ABSENT:
            self.callback(delattr, owner, name)
        else:
            self.callback(setattr, owner, name, previous)

    def wrap(self, owner: object, name: str) -> Callable[[Callable[..., Any]], None]:
        """Decorates a function that takes the original, then the original's arguments."""

        def install(wrapper: Callable[..., Any]) -> None:
            original = getattr(owner, name)

            @functools.wraps(original)
            def replacement(*args: Any, **kwargs: Any) -> Any:
                if self.serves_this_thread():
                    return wrapper(original, *args, **kwargs)
                return original(*args, **kwargs)

            static = isinstance(inspect.getattr_static(owner, name), staticmethod)
            self.set(owner, name, staticmethod(replacement) if static else replacement)

        return install

    def when_imported(self, module: str, callback: Callable[[ModuleType], None]) -> None:
        loaded = sys.modules.get(module)
        if loaded is None or getattr(loaded.__spec__, "_initializing", False):
            self._watcher.after.setdefault(module, []).append(callback)
        else:
            callback(loaded)

    def before_import(self, module: str, callback: Callable[[ModuleType], None]) -> None:
        self._watcher.before.setdefault(module, []).append(callback)


def bind(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> inspect.BoundArguments:
    """A call's arguments by name, however the caller passed them."""
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound
