"""HTML pages. Every value is escaped, and head.html forbids scripts and requests."""

from typing import Any


def render(template: str, **values: Any) -> str:
    from jinja2 import Environment, PackageLoader, StrictUndefined  # `show` need not wait for it

    pages = Environment(
        loader=PackageLoader("scaling.report"), autoescape=True, undefined=StrictUndefined
    )
    return pages.get_template(template).render(**values)
