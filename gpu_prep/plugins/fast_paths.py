"""Dispatch a framework's method to a fast path that each instance selects when it is built."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

from gpu_prep.plugins import decisions, revisions

# Called as fast_path(original_method, instance, *args, **kwargs). It must be picklable, since
# datasets are sent to spawned workers.
FastPath = Callable[..., Any]
# Takes the new instance and its constructor's arguments by name. It raises ValueError or
# TypeError, whose message is logged, if the fast path would not give the framework's results.
FastPathFactory = Callable[[Any, Mapping[str, Any]], FastPath]

_PREFIX = "_gpu_prep_"  # of the instance attribute that holds a method's fast path
_originals: dict[Any, Any] = {}  # the framework's function behind each wrapper


def replace_method(
    owner: type, method_name: str, step: str, digests: Mapping[str, str], factory: FastPathFactory
) -> None:
    """Wrap `owner.method_name`. Subclasses, and code that differs from `digests`, fall back."""
    original, initialize = getattr(owner, method_name), owner.__init__  # type: ignore[misc]

    def select_fast_path(self: object, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        fast_path, reason = None, None
        if type(self) is not owner:
            reason = f"{type(self).__name__} is an unknown subclass of {owner.__name__}"
        elif decisions.are_fast_paths_enabled() and not (reason := find_modification(digests)):
            arguments = inspect.signature(initialize).bind(self, *args, **kwargs).arguments
            try:
                fast_path = factory(self, arguments)
            except (ValueError, TypeError) as error:
                reason = str(error)
        vars(self)[_PREFIX + method_name] = fast_path if decisions.decide(step, reason) else None

    def dispatch(self: object, *args: Any, **kwargs: Any) -> Any:
        if fast_path := vars(self).get(_PREFIX + method_name):
            return fast_path(original, self, *args, **kwargs)
        return original(self, *args, **kwargs)

    wrap_function(owner, "__init__", select_fast_path)
    wrap_function(owner, method_name, dispatch)


def get_fast_paths(instance: object) -> dict[str, FastPath | None]:
    """The instance's selection for each replaced method, where None is a fallback."""
    attributes = getattr(instance, "__dict__", {}).items()
    return {k.removeprefix(_PREFIX): v for k, v in attributes if k.startswith(_PREFIX)}


def wrap_function(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Set `owner.name` to `wrapper`, which `find_modification` then treats as the original."""
    original = getattr(owner, name)
    _originals[wrapper] = _originals.get(original, original)
    setattr(owner, name, functools.wraps(original)(wrapper))


def find_modification(digests: Mapping[str, str]) -> str | None:
    """A fallback reason if a function was edited in its file or reassigned at run time."""
    if reason := revisions.describe_mismatch(digests):
        return reason
    for definition in digests:
        module_name, _, qualified_name = definition.partition(":")
        module = function = sys.modules.get(module_name)
        for name in qualified_name.split("."):
            function = getattr(function, name, None)
        code = getattr(_originals.get(function, function), "__code__", None)
        if module is not None and code is not None and code.co_filename != module.__file__:
            return f"{definition} was reassigned to a function in {code.co_filename}"
    return None


def require_settings(**settings: tuple[object, object]) -> None:
    """Raise the ValueError of a `FastPathFactory` unless each (actual, supported) pair is equal."""
    for name, (actual, supported) in settings.items():
        if actual != supported:
            raise ValueError(f"{name}={actual!r} has no fast path")
