"""MkDocs hooks that show the README as the home page, and tables as GitHub does."""

import re
from pathlib import Path
from typing import Any

README = Path(__file__).parents[2] / "README.md"


def _moved(link: re.Match[str]) -> str:
    """A link as seen from `docs/`. One to a file outside the site is left as its text."""
    text, target = link.groups()
    if target.startswith("docs/"):
        return f"[{text}]({target.removeprefix('docs/')})"
    return link[0] if target.startswith(("#", "http:", "https:")) else text


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    if page.file.src_uri != "index.md":
        return markdown
    # The odd parts are blocks of code.
    parts = re.split(r"(```.*?```)", README.read_text(encoding="utf-8"), flags=re.DOTALL)
    parts[::2] = [re.sub(r"\[([^]]*)\]\(([^)]*)\)", _moved, part) for part in parts[::2]]
    return "".join(parts)


def on_page_content(html: str, **_: Any) -> str:
    """Drop the backslash that keeps a bar in a cell's code from ending the cell."""
    return re.sub(r"<td.*</td>", lambda cell: cell[0].replace(r"\|", "|"), html)
