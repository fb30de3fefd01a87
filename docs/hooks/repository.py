"""MkDocs hooks that show the README and CONTRIBUTING.md on the site, and tables as GitHub does."""

import re
from pathlib import Path

from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[2]
# The file in the repository's root that takes the place of each page.
SHOWN = {"index.md": "README.md", "contributing.md": "CONTRIBUTING.md"}


def _moved(link: re.Match[str]) -> str:
    """A link as seen from `docs/`. One to a file outside the site is left as its text."""
    text, target = link.groups()
    for page, name in SHOWN.items():
        target = re.sub(f"^{name}", f"docs/{page}", target)
    if target.startswith("docs/"):
        return f"[{text}]({target.removeprefix('docs/')})"
    return link[0] if target.startswith(("#", "http:", "https:")) else text


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    if page.file.src_uri not in SHOWN:
        return markdown
    text = (ROOT / SHOWN[page.file.src_uri]).read_text(encoding="utf-8")
    # The odd parts are blocks of code.
    parts = re.split(r"(```.*?```)", text, flags=re.DOTALL)
    parts[::2] = [re.sub(r"\[([^]]*)\]\(([^)]*)\)", _moved, part) for part in parts[::2]]
    return "".join(parts)


def on_page_content(html: str, **_: object) -> str:
    """Drop the backslash that keeps a bar in a cell's code from ending the cell."""
    return re.sub(r"<td.*</td>", lambda cell: cell[0].replace(r"\|", "|"), html)
