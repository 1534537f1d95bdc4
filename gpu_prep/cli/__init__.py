"""The `gpu-prep` command. Each module of this package that defines `main` is a subcommand."""

import argparse
import pkgutil
import sys
from collections.abc import Iterable, Sequence
from importlib import import_module, metadata
from types import ModuleType

USAGE_ERROR, INTERRUPTED = 2, 130


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="gpu-prep",
        description="Voxelize LiDAR and pool BEV features, with the same bytes on CPU and GPU.",
    )
    parser.add_argument(
        "--version", action=_VersionAction, nargs=0, help="print the version and exit"
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    arguments = sys.argv[1:] if arguments is None else arguments
    names = [module.name for module in pkgutil.iter_modules(__path__)]
    # Only the requested command is loaded. Help and usage errors list them all.
    for name, module in _load_commands(set(names) & set(arguments[:1])) or _load_commands(names):
        description = module.__doc__ or ""
        command = commands.add_parser(
            name,
            help=description.partition("\n")[0],
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
        command.set_defaults(main=module.main)
    options = parser.parse_args(arguments)
    try:
        return options.main(options)
    except (ValueError, TypeError, OSError) as error:
        print(f"gpu-prep: error: {error}", file=sys.stderr)
        return USAGE_ERROR
    except KeyboardInterrupt:
        print("gpu-prep: interrupted", file=sys.stderr)
        return INTERRUPTED


def _load_commands(names: Iterable[str]) -> list[tuple[str, ModuleType]]:
    modules = ((name, import_module(f"{__name__}.{name}")) for name in names)
    return [(name, module) for name, module in modules if hasattr(module, "main")]


class _VersionAction(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(f"gpu-prep {metadata.version('gpu-prep')}")
        parser.exit()
