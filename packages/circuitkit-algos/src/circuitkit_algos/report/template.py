"""Fill a page's template. Users' text is escaped there, and scripts set it only as text."""

from typing import Any

import jinja2

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "web"), autoescape=True, trim_blocks=True
)
_TEMPLATES.policies["json.dumps_kwargs"] = {"separators": (",", ":")}  # and keys stay in order


def filled(template: str, **values: Any) -> str:
    """Return a whole page, which needs no other file and no network."""
    return _TEMPLATES.get_template(template).render(**values)
