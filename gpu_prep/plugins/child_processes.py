"""Keep plugins active in child interpreters: spawned workers, torchrun ranks and shell scripts.

The environment names the plugins, and puts `startup/sitecustomize.py` on PYTHONPATH. That module
activates a plugin when its framework is first imported, so other children are unaffected.
"""

import os
from collections.abc import MutableMapping
from pathlib import Path

PLUGINS_VARIABLE = "GPU_PREP_PLUGINS"
STARTUP_DIRECTORY = Path(__file__).with_name("startup")


def propagate_plugin(plugin: str, environment: MutableMapping[str, str] = os.environ) -> None:
    """Activate `gpu_prep.plugins.<plugin>` in every interpreter that inherits `environment`."""
    prepend_entry(environment, PLUGINS_VARIABLE, plugin)
    prepend_entry(environment, "PYTHONPATH", str(STARTUP_DIRECTORY))


def prepend_entry(environment: MutableMapping[str, str], variable: str, entry: str) -> None:
    """Move or add `entry` to the front of a variable that is a list like PATH."""
    entries = environment[variable].split(os.pathsep) if environment.get(variable) else []
    environment[variable] = os.pathsep.join([entry, *(e for e in entries if e != entry)])
