"""Modules that stand in for compiled extensions and for packages that are not installed."""

from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NoReturn

from gpu_prep.plugins import decisions, import_hooks

# A callable is called when the module is first imported, which keeps activation fast.
Members = Mapping[str, object] | Callable[[], Mapping[str, object]]


def install_extension(name: str, members: Members, build_hint: str) -> None:
    """Serve `members` as the extension module `name`.

    Any other op comes from the built extension. Without one, it raises NotImplementedError with
    `build_hint` when called. With the fast paths off, a built extension serves every op.
    """

    def create_module(name: str, spec: ModuleSpec | None) -> ModuleType:
        built, failure = try_import(spec)
        if built is not None and not (members and decisions.are_fast_paths_enabled()):
            decisions.record(name, False, "the built extension serves every op")
            return built
        if members:
            other_ops = "the built extension" if built else f"unavailable ({failure})"
            decisions.record(name, True, f"other ops: {other_ops}")
        hint = f"gpu-prep does not implement it, and {name} is unavailable ({failure})"
        return create_stand_in(name, members, f"{hint}. {build_hint}", built)

    import_hooks.substitute_module(name, create_module)


def install_fallback(name: str, members: Members, install_hint: str) -> None:
    """Serve `members` as the module `name` only if importing the real module fails."""

    def create_module(name: str, spec: ModuleSpec | None) -> ModuleType:
        module, failure = try_import(spec)
        hint = f"{name} is unavailable ({failure}). {install_hint}"
        return module or create_stand_in(name, members, hint)

    import_hooks.substitute_module(name, create_module)


def create_stand_in(
    name: str, members: Members, hint: str, delegate: ModuleType | None = None
) -> ModuleType:
    """A module of `members`. Other names come from `delegate`, or else raise when called."""
    module = ModuleType(name)

    def get_missing_member(member: str) -> object:
        if member.startswith("__"):
            raise AttributeError(f"module {name!r} has no attribute {member!r}")
        if delegate is not None:
            return getattr(delegate, member)
        return vars(module).setdefault(member, create_unavailable(f"{name}.{member}", hint))

    vars(module).update(members() if callable(members) else members)
    vars(module)["__getattr__"] = get_missing_member
    return module


def create_unavailable(qualified_name: str, hint: str) -> type:
    """A class that raises when called, so that it can replace a function or a base class."""

    def raise_unavailable(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(f"cannot call {qualified_name}: {hint}")

    return type(qualified_name.rpartition(".")[2], (), {"__new__": raise_unavailable})


def try_import(spec: ModuleSpec | None) -> tuple[ModuleType | None, str]:
    """The module, or None and the reason. A binary for another torch fails in many ways."""
    if spec is None:
        return None, "not built or installed"
    try:
        return import_hooks.execute_spec(spec), ""
    except Exception as error:
        return None, f"its import raised {type(error).__name__}: {error}"
