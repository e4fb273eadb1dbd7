"""Find circuits in transformer language models.

Core's public names are listed in `__init__.pyi`, and plugins add others, such as `Pipeline`. Each
is imported on first use, so that a plugin or `circuitkit --help` need not wait for torch. Helpers
for plugins live in the folders below.
"""

from importlib.util import find_spec
from typing import Any

import lazy_loader

from circuitkit.plugins.offers import PublicName as _PublicName
from circuitkit.plugins.registry import registry as _registry

__version__ = "0.1.0"
_core_name, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    # Python asks here before it imports a submodule too, which a plugin may do while it loads.
    is_ours = name in __all__ or find_spec(f"{__name__}.{name}")
    if not is_ours and _registry().named(_PublicName, name):
        return _registry().find(_PublicName, name).load()
    return _core_name(name)
