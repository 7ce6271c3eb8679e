"""A self-contained HTML page, made from a template in `page/`."""

import base64
import dataclasses
import hashlib
import html
import importlib.resources
import os
from typing import Any

import jinja2

from gfcr_jax.storage import locate, write_whole, writing


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Page:
    html: str
    _text: str

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the page atomically."""
        with writing(locate(path)):
            locate(path).parent.mkdir(parents=True, exist_ok=True)
            write_whole(locate(path), self.html)

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles and script apart from the notebook's.
        frame = 'sandbox="allow-scripts" title="gfcr report" style="width:100%;height:900px;border:0"'
        return f'<div><iframe {frame} srcdoc="{html.escape(self.html)}"></iframe></div>'


def render(name: str, **values: Any) -> str:
    """The template `page/NAME.html`, in which every value is escaped."""
    files = importlib.resources.files("gfcr_jax.reporting") / "page"
    template, style, script = (
        (files / file).read_text("utf-8") for file in (f"{name}.html", "report.css", "report.js")
    )
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["number"] = lambda x, form: format(x, form) if isinstance(x, int | float) else "-"
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = environment.from_string(template).render(
        style=style, script=script, script_hash=script_hash, **values
    )
    return page.encode(errors="replace").decode()  # JSON can hold half a surrogate pair, and a file cannot
