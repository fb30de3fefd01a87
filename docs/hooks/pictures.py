"""A MkDocs hook that draws each page's pictures, by running its examples."""

import functools
import logging
import posixpath
import re
import time
from pathlib import Path

from examples import examples, pictures_to_draw, run
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

log = logging.getLogger("mkdocs.hooks.pictures")


@functools.cache
def _drawn(page: Path, code: tuple[str, ...]) -> dict[str, bytes]:
    """With the code in the key, `mkdocs serve` runs a page again only if its examples changed."""
    start = time.perf_counter()
    pictures = run(page)
    log.info("Ran the examples of %s in %.1f s", page.name, time.perf_counter() - start)
    return pictures


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for file in files.documentation_pages():
        page = Path(config.docs_dir, file.src_uri)
        for name in dict.fromkeys(pictures_to_draw(page)):
            pictures = _drawn(page, tuple(examples(page)))
            uri = posixpath.join(posixpath.dirname(file.src_uri), name)
            if name not in pictures:
                raise PluginError(f"{file.src_uri} shows {name}, which its examples do not save")
            if uri in files.src_uris:
                raise PluginError(f"{file.src_uri} draws {name}, and so does another page")
            files.append(File.generated(config, uri, content=pictures[name]))
    return files


def on_page_content(html: str, page: Page, **_: object) -> str:
    if re.search(r'<img alt="\s*"', html):
        log.warning("%s has a picture with no alt text", page.file.src_uri)
    return html
