"""Print pip constraints that pin what the tests install to its lower bound in pyproject.toml."""

import re
import tomllib
from collections.abc import Iterator
from pathlib import Path

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]


def pins(requirements: list[str]) -> Iterator[str]:
    for requirement in requirements:
        if own := re.fullmatch(r"quantumdyn\[(.+)\]", requirement):
            for extra in own[1].split(","):
                yield from pins(PROJECT["optional-dependencies"][extra])
        elif bounded := re.match(r"([\w.-]+)(?:\[.+\])?>=([\w.]+)", requirement):
            yield f"{bounded[1]}=={bounded[2]}"


if __name__ == "__main__":
    print(*sorted(set(pins([*PROJECT["dependencies"], "quantumdyn[test]"]))), sep="\n")
