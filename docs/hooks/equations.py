"""A MkDocs hook that turns formulas into MathML, which browsers typeset with no script.

`pymdownx.arithmatex` finds the formulas, and latex2mathml converts them. It lets most mistakes
through, so they are looked for here, and each is a warning that fails a strict build.
"""

import html
import itertools
import logging
import re
from xml.etree import ElementTree

from latex2mathml.converter import convert
from mkdocs.structure.pages import Page

log = logging.getLogger("mkdocs.hooks.equations")

_FORMULA = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)
_CODE = re.compile(r"<(code|pre)\b.*?</\1>", re.DOTALL)
_ENVIRONMENTS = {"align*", "array", "bmatrix", "cases", "matrix", "pmatrix", "split"}
_ARGUMENTS = {"mfrac": 2, "mroot": 2, "msub": 2, "msup": 2, "msubsup": 3, "mover": 2, "munder": 2}
_FUNCTION = re.compile(r"[A-Za-z]{2,}")


def _parsed(latex: str, display: str) -> ElementTree.Element:
    """The formula's MathML, or an exception that names its mistake."""
    unescaped = re.sub(r"\\.", "", latex)
    if unescaped.count("{") != unescaped.count("}"):
        raise ValueError("its braces do not match")
    # latex2mathml knows `aligned` only under the name of its twin.
    latex = latex.replace("{aligned}", "{split}")
    if unknown := set(re.findall(r"\\begin\{(.*?)\}", latex)) - _ENVIRONMENTS:
        raise ValueError(f"the environment {min(unknown)} is unknown")
    math = ElementTree.fromstring(re.sub(r' xmlns="[^"]*"', "", convert(latex, display=display)))
    for node in math.iter():
        if re.match(r"\\.", node.text or ""):
            raise ValueError(f"the command {node.text} is unknown")
        if len(node) != _ARGUMENTS.get(node.tag, len(node)):
            raise ValueError("a fraction, a root or a script lacks an argument")
    return math


def _space_as_in_tex(math: ElementTree.Element) -> None:
    """Browsers pad a ket's bar, a slash and a sign as operators, and set sin x as one word."""
    for node in math.iter():
        for before, child in itertools.pairwise([None, *node]):
            if child.text == "−" and (before is None or before.text in ("=", "(", "[", ",", "≈")):
                child.set("form", "prefix")
        if node.tag == "mo" and node.text in ("|", "∣", "‖", "/"):
            node.attrib |= {"lspace": "0", "rspace": "0"}
        elif node.tag in ("mi", "mo") and _FUNCTION.fullmatch(node.text or ""):
            node.tag = "mo"
            node.attrib |= {"lspace": "0.12em", "rspace": "0.12em"}


def on_page_content(content: str, page: Page, **_: object) -> str:
    def typeset(formula: re.Match[str]) -> str:
        tag, latex = formula[1], html.unescape(formula[2]).strip()
        try:
            math = _parsed(latex, "block" if tag == "div" else "inline")
        except Exception as error:  # latex2mathml's exceptions have no common base
            log.warning("%s: cannot typeset %s: %r", page.file.src_uri, latex, error)
            return formula[0]
        _space_as_in_tex(math)
        return f'<{tag} class="arithmatex">{ElementTree.tostring(math, "unicode")}</{tag}>'

    if "$" in _CODE.sub("", _FORMULA.sub("", content)):
        log.warning(
            "%s has a $ outside code and formulas. Put blank lines around a displayed formula, "
            "and no spaces just inside the signs of an inline one",
            page.file.src_uri,
        )
    return _FORMULA.sub(typeset, content)
