"""A Griffe extension that shows signatures as a caller sees them."""

import inspect
from typing import Any

import griffe

# Only the package builds these, and the subclasses of these.
RETURNED = {"Report", "Fitted", "Optimized", "Gates"}


class Signatures(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        _add_gates(pkg["circuits.gates"])
        _add_messages(pkg["errors.Status"])
        _tidy(pkg)


def _capital(text: str) -> str:
    return text[0].upper() + text[1:]


def _add_messages(status: griffe.Class) -> None:
    """Each code is described by its own `message`."""
    for code in griffe.dynamic_import(status.path):
        member = status[code.name]
        member.docstring = griffe.Docstring(f"{_capital(code.message)}.", parent=member)


def _add_gates(module: griffe.Module) -> None:
    """The standard gates are made at run time, so in the source they look like constants."""
    gates = griffe.dynamic_import(module.path)
    for name in gates.__all__:
        if not module[name].is_alias and module[name].is_attribute:
            made, kind = getattr(gates, name), griffe.ParameterKind.positional_or_keyword
            names = inspect.signature(made).parameters
            gate = griffe.Function(
                name,
                lineno=module[name].lineno,
                parameters=griffe.Parameters(*(griffe.Parameter(x, kind=kind) for x in names)),
                returns=griffe.ExprName("Gates", module),
            )
            # The docstring starts with the signature, which the page already shows.
            meaning = made.__doc__.split("`: ", 1)[-1]
            is_prose = meaning.startswith(("a ", "the ", "controlled ", "doubly "))
            gate.docstring = griffe.Docstring(
                _capital(meaning) if is_prose else meaning, parent=gate, parser="google"
            )
            module.set_member(name, gate)


def _tidy(parent: griffe.Object) -> None:
    if isinstance(parent, griffe.Class) and RETURNED & {c.name for c in (parent, *parent.mro())}:
        parent.members.pop("__init__", None)
    for member in parent.members.values():
        if isinstance(member, griffe.Function):
            _tidy_function(member)
        elif isinstance(member, griffe.Attribute):
            member.labels -= {"class-attribute", "instance-attribute"}
            if str(member.value).startswith("eqx.field("):
                member.value = None
        elif isinstance(member, griffe.Module | griffe.Class):
            _tidy(member)


def _tidy_function(function: griffe.Function) -> None:
    """Leave out `Any`, which says nothing, and give a named default as its value."""
    if str(function.returns) == "Any":
        function.returns = None
    for parameter in function.parameters:
        if str(parameter.annotation) == "Any":
            parameter.annotation = None
        default = parameter.default
        named = isinstance(default, griffe.ExprName) and default.name.isupper()
        if named and "." in default.canonical_path:
            value = griffe.dynamic_import(default.canonical_path)
            if type(value) in (int, float, str):
                parameter.default = repr(value)
