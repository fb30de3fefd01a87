"""The precision that a program asks for, and that a device gives."""

import collections
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from .._precision import get_precision, real_dtype
from .._reports import Table, Verdict
from .._tracing import lowered_operations
from ..devices.naming import as_device, describe
from ..linalg import planes

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")
_NAMES = {"f64": "float64", "f32": "float32", "f16": "float16", "bf16": "bfloat16"}
_PRODUCTS = ("stablehlo.dot_general", "stablehlo.dot", "stablehlo.convolution")
# Large enough for a device to use its matrix units.
_SIZE = 128


@dataclass(frozen=True)
class Products:
    """A `count` of matrix products that `multiply` and `accumulate` in the same types."""

    multiply: str
    accumulate: str
    count: int

    @property
    def are_full(self) -> bool:
        return {self.multiply, self.accumulate} <= {"float32", "float64"}


@dataclass(frozen=True, repr=False)
class ArithmeticReport(Verdict):
    """What `arithmetic_report` found.

    Attributes:
        ok: Whether the device kept every bit, and no product can fall below float32.
        device: The device that was measured.
        precision: The precision in force.
        bits: The significant bits that the device kept to `"multiply"`, `"accumulate"` and
            `"store"`, and to multiply in a product that asks for no precision, `"default"`.
        platform: What the program was lowered for, or None without `fn`.
        products: Each kind of matrix product in the program: the types to `multiply` and to
            `accumulate` in, and their `count`.
        stored: The floating-point types that the program carries through its loops and returns.
    """

    ok: bool
    device: str
    precision: str
    bits: dict[str, int]
    platform: str | None
    products: list[Products]
    stored: list[str]

    def _blocks(self) -> list[str | Table]:
        lowest, full = min(self.bits[use] for use in USES), full_bits(self.precision)
        kept = f"all {full}" if lowest >= full else f"only {lowest} of {full}"
        conclusion = f"In {self.precision} precision, {self.device} keeps {kept} bits."
        labels = {"default": "multiply, if a product asks for no precision"}
        measured = Table(("to", "bits"), [(labels.get(k, k), n) for k, n in self.bits.items()])
        if self.platform is None:
            return [conclusion, measured]
        if loose := sum(p.count for p in self.products if not p.are_full):
            conclusion += (
                f" {loose} of the program's matrix products may run in fewer: give them full "
                "types and "
                '`precision="highest"`.'
            )
        rows = [(p.count, p.multiply, p.accumulate) for p in self.products]
        return [
            conclusion,
            measured,
            Table((f"products on {self.platform}", "multiply", "accumulate"), rows),
            f"The program stores {' and '.join(self.stored) or 'no floating-point numbers'}.",
        ]


USES = ("multiply", "accumulate", "store")


def full_bits(precision: str) -> int:
    return 53 if precision == "double" else 24


def arithmetic_report(
    fn: Callable[..., Any] | None = None,
    *args: Any,
    device: Any = None,
    platform: str | None = None,
) -> ArithmeticReport:
    """The precision really used to multiply, accumulate and store.

    The device is measured with numbers that show each lost bit. `fn(*args)` is not run: the
    program that it lowers to is read, the rules of its derivatives included.

    Args:
        fn: A function that `jax.jit` can trace. Without it, only the device is measured.
        device: A JAX device or its name, such as `"gpu:1"`. The default is JAX's.
        platform: What to lower for, such as `"cuda"`, which need not be present. The default is
            the device's.

    Examples:
        >>> qd.verify.arithmetic_report().bits["multiply"]
        53
    """
    chosen, platform = as_device(device), "cuda" if platform == "gpu" else platform
    if fn is not None and not callable(fn):
        raise ValueError(f"`fn` must be a function, got {type(fn).__name__}")
    if platform is not None and (fn is None or platform not in _PLATFORMS):
        raise ValueError(
            f"`platform` needs `fn`, and must be one of {_PLATFORMS}, got {platform!r}"
        )
    products: list[Products] = []
    stored: list[str] = []
    with jax.default_device(chosen):
        bits = _measured_bits()
        if fn is not None:
            numbers, rest = eqx.partition(args, eqx.is_inexact_array_like)
            program = jax.jit(lambda x: eqx.filter(fn(*eqx.combine(x, rest)), eqx.is_array))
            lowered = program.trace(numbers).lower(
                lowering_platforms=(platform,) if platform else None
            )
            platform = platform or chosen.platform
            products, stored = _read(lowered, platform)
    ok = min(bits[use] for use in USES) >= full_bits(get_precision())
    ok &= all(p.are_full for p in products)
    return ArithmeticReport(ok, describe(chosen), get_precision(), bits, platform, products, stored)


def _measured_bits() -> dict[str, int]:
    """Row k of each sum is 1 + 2⁻ᵏ, which takes k + 1 bits."""
    small = np.ldexp(1.0, -np.arange(1, _SIZE + 1).clip(max=60)).astype(real_dtype())
    parts, ones = np.zeros((_SIZE, _SIZE), small.dtype), np.ones((_SIZE, _SIZE), small.dtype)
    parts[:, 0], parts[:, 1] = 1, small

    def sums(whole: jax.Array, parts: jax.Array, ones: jax.Array) -> dict[str, jax.Array]:
        return {
            "multiply": planes.real_product(whole[..., None], ones),
            "accumulate": planes.real_product(parts[..., None], ones),
            "store": parts[:, :1] + parts[:, 1:2],
            "default": jnp.matmul(whole, ones),
        }

    found = jax.jit(sums)(np.diag(1 + small), parts, ones)
    kept = {use: np.asarray(found[use], float)[:, 0] - 1 == small for use in (*USES, "default")}
    return {use: 1 + int(np.logical_and.accumulate(x).sum()) for use, x in kept.items()}


def _read(lowered: jax.stages.Lowered, platform: str) -> tuple[list[Products], list[str]]:
    kinds: collections.Counter[tuple[str, str]] = collections.Counter()
    stored: set[str] = set()
    for op in lowered_operations(lowered, *_PRODUCTS, "stablehlo.while", "func.func"):
        types = _float_names(value.type for value in (*op.operands, *op.results))
        if op.name in _PRODUCTS and types:
            kinds[_multiplied_in(op, types[0], platform), types[-1]] += 1
        elif op.name == "stablehlo.while":
            stored.update(types)
        elif op.name == "func.func" and ir.StringAttr(op.attributes["sym_name"]).value == "main":
            signature = ir.FunctionType(ir.TypeAttr(op.attributes["function_type"]).value)
            stored.update(_float_names([*signature.inputs, *signature.results]))
    return [Products(*kind, count) for kind, count in sorted(kinds.items())], sorted(stored)


def _float_names(types: Iterable[ir.Type]) -> list[str]:
    """The real type of each floating-point or complex tensor."""
    elements = [x.element_type for x in types if isinstance(x, ir.ShapedType)]
    reals = [x.element_type if isinstance(x, ir.ComplexType) else x for x in elements]
    return [_NAMES.get(str(x), str(x)) for x in reals if isinstance(x, ir.FloatType)]


def _multiplied_in(product: ir.Operation, operand: str, platform: str) -> str:
    attributes = product.attributes
    if "algorithm" in attributes:
        name = str(stablehlo.DotAlgorithm(attributes["algorithm"]).lhs_precision_type)
        return _NAMES.get(name, name.upper())
    asked = ir.ArrayAttr(attributes["precision_config"]) if "precision_config" in attributes else ()
    is_highest = [stablehlo.PrecisionAttr(x).value for x in asked] == ["HIGHEST"] * 2
    if operand != "float32" or platform == "cpu" or is_highest:
        return operand
    return f"{'bfloat16' if platform == 'tpu' else 'TF32'} at the device's choice"
