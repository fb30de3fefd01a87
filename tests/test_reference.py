"""The reference under `docs/api` lists every public name, and docstrings match signatures."""

import functools
import inspect
import re
from pathlib import Path

import pytest

import quantumdyn as qd

ROOT = Path(__file__).parent.parent
PAGES = sorted(ROOT.glob("docs/api/*.md"))


def public(module):
    """Each public object by its full name. A namespace comes before its contents."""
    for name in module.__all__:
        value = getattr(module, name)
        yield f"{module.__name__}.{name}", value
        if inspect.ismodule(value):
            yield from public(value)


def members(path, cls):
    """The public methods and properties that a class has from this package."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("quantumdyn")]
    for name in sorted({name for base in ours for name in vars(base) if name[0] != "_"}):
        value = getattr(cls, name, None)
        if isinstance(value, property | functools.cached_property) or inspect.isroutine(value):
            yield f"{path}.{name}", value


NAMES = dict(public(qd))
CLASSES = {path: value for path, value in NAMES.items() if inspect.isclass(value)}
EVERYTHING = NAMES | {k: v for path, cls in CLASSES.items() for k, v in members(path, cls)}


def listed():
    """The names that the pages show. A namespace brings its own, unless `members` is false."""
    text = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)
    for path, options in re.findall(r"^::: (\S+)\n((?: +.*\n)*)", text, re.MULTILINE):
        yield path
        if inspect.ismodule(NAMES.get(path)) and "members: false" not in options:
            yield from (f"{path}.{name}" for name in NAMES[path].__all__)


def entries(value, heading):
    """What stands before the colon in each entry of a section of the docstring."""
    text = inspect.cleandoc(value.__doc__ or "")
    sections = re.findall(rf"^{heading}:\n((?:    .*\n?)+)", text, re.MULTILINE)
    return re.findall(r"^    (\S[^:\n]*)", "".join(sections), re.MULTILINE)


def test_every_public_name_is_listed_once():
    shown = list(listed())
    assert sorted(set(NAMES) - set(shown)) == [], "add these to a page in docs/api"
    assert sorted(shown) == sorted(NAMES), "these are listed twice, or are not public"


@pytest.mark.parametrize("page", [*PAGES, *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name)
def test_every_page_is_in_the_navigation(page):
    navigation = (ROOT / "mkdocs.yml").read_text(encoding="utf-8").split()
    assert page.relative_to(ROOT / "docs").as_posix() in navigation


def test_everything_public_has_a_docstring():
    # A dataclass with none is given its signature as one.
    made_up = [
        path for path, c in CLASSES.items() if (c.__doc__ or "").startswith(f"{c.__name__}(")
    ]
    assert [path for path, value in EVERYTHING.items() if not inspect.getdoc(value)] + made_up == []


def test_documented_arguments_exist():
    documented = [(path, x) for path, value in EVERYTHING.items() for x in entries(value, "Args")]
    assert ("quantumdyn.sesolve", "max_steps") in documented
    assert [
        (path, name)
        for path, name in documented
        if name.lstrip("*") not in inspect.signature(EVERYTHING[path]).parameters
    ] == []


def test_documented_attributes_exist():
    documented = [(path, x) for path, cls in CLASSES.items() for x in entries(cls, "Attributes")]
    assert ("quantumdyn.Result", "final") in documented
    assert [
        (path, name)
        for path, name in documented
        if not hasattr(CLASSES[path], name)
        and not any(name in inspect.get_annotations(base) for base in CLASSES[path].__mro__)
    ] == []


def test_examples_have_a_heading():
    # Without one, Markdown takes `>>>` for a quotation.
    before = {path: (x.__doc__ or "").partition("Examples:")[0] for path, x in EVERYTHING.items()}
    assert [path for path, text in before.items() if ">>>" in text] == []
