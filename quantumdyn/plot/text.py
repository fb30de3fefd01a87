"""Users' names as matplotlib text, which reads `$` as a formula and a first `_` as "no legend"."""

import re

# It has no width, and keeps an underscore from coming first.
_INVISIBLE = "\u200b"
_DOLLAR = re.compile(r"(?<!\\)\$")
_TWO_PRICES = re.compile(r"\$\d[^$]*\$\d")


def _is_a_formula(line: str) -> bool:
    import matplotlib
    from matplotlib.mathtext import MathTextParser

    if len(_DOLLAR.findall(line)) % 2 or _TWO_PRICES.search(line):
        return False
    if not matplotlib.rcParams["text.usetex"]:
        try:
            MathTextParser("path").parse(line)
        except (ValueError, RecursionError):
            return False
    return True


def readable(name: object) -> str:
    """A well-formed formula stays one. Any other text is escaped, and so drawn as it is written."""
    text = str(name)
    if all("$" not in line or _is_a_formula(line) for line in text.split("\n")):
        return text
    return text.replace("$", r"\$")


def legend_label(name: object) -> str:
    """`readable`, and listed by any legend, including one that the user makes later."""
    text = readable(name)
    is_hidden = text.startswith("_") and text != "_nolegend_"
    return _INVISIBLE + text if is_hidden or text != str(name) else text


def as_written(label: str) -> tuple[str, bool]:
    """The name that `legend_label` was given, and whether to look for formulas in it."""
    if not label.startswith(_INVISIBLE):
        return label, True
    return label[1:].replace(r"\$", "$"), r"\$" not in label
