"""Install fast paths and the evaluation stand-in when the framework imports their modules."""

from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType

from gpu_prep.plugins import (
    decisions,
    evaluation_iou,
    fast_paths,
    import_hooks,
    revisions,
    stand_ins,
)

# Returns the digests of the framework code that a step or a module relies on.
DigestGetter = Callable[[str], Mapping[str, str]]


def install_fast_path(
    step: str, definition: str, factory: fast_paths.FastPathFactory, get_digests: DigestGetter
) -> None:
    """Replace the method `definition`, as in "package.module:Class.method", after its import."""
    module_name, _, qualified_name = definition.partition(":")
    class_name, method_name = qualified_name.split(".")

    def replace_method(module: ModuleType) -> None:
        owner = getattr(module, class_name, None)
        if owner is None or not hasattr(owner, method_name):
            decisions.record(step, False, f"{module_name} has no {qualified_name}")
            return

        def call_inherited(instance: object, *args: object, **kwargs: object) -> object:
            return getattr(super(owner, instance), method_name)(*args, **kwargs)

        if method_name not in vars(owner):  # a later patch of the base class must take effect
            fast_paths.wrap_function(owner, method_name, call_inherited)
        fast_paths.replace_method(owner, method_name, step, get_digests(step), factory)

    import_hooks.call_after_import(module_name, replace_method)


def install_evaluation_iou(module_name: str, get_digests: DigestGetter) -> None:
    """Stand in for a `numba.cuda` rotated IoU, unless it should be kept and can be compiled."""

    def create_module(name: str, spec: ModuleSpec | None) -> ModuleType:
        reason = revisions.describe_mismatch(get_digests(name))
        if not decisions.are_fast_paths_enabled():
            reason = f"{decisions.FAST_PATHS_VARIABLE}=0"
        module = stand_ins.try_import(spec)[0] if reason else None
        decisions.record(name, module is None, reason if module and reason else "")
        members = {"rotate_iou_gpu_eval": evaluation_iou.rotate_iou_gpu_eval}
        hint = "gpu-prep does not implement it."
        return module or stand_ins.create_stand_in(name, members, hint)

    import_hooks.substitute_module(module_name, create_module)
