"""A signal as a sum of envelopes on carriers, for the rotating-wave approximation."""

import functools
import itertools
import operator
from typing import NamedTuple

import jax.numpy as jnp

from .._arrays import Numbers, namespace
from .base import Constant, Mapped, Product, Shifted, Signal, Sum
from .shapes import Chirp, Cosine, Phasor, Sweep


class Carried(NamedTuple):
    """envelope(t) · exp(i · omega · t)."""

    envelope: Signal
    omega: Numbers


def tones(signal: Signal) -> list[Carried]:
    """Parts that sum to `signal`. Only `Cosine`, `Phasor` and `Chirp` count as carriers."""
    if isinstance(signal, Phasor):
        return [Carried(Constant(signal.amplitude) * _turn(signal.phase), signal.omega)]
    if isinstance(signal, Cosine):
        half = Constant(signal.amplitude / 2)
        return [Carried(half * _turn(s * signal.phase), s * signal.omega) for s in (1, -1)]
    if isinstance(signal, Chirp):
        return [
            Carried(half * Sweep(sign * signal.rate), omega)
            for (half, omega), sign in zip(
                tones(Cosine(signal.amplitude, signal.omega, signal.phase)), (1, -1), strict=True
            )
        ]
    if isinstance(signal, Sum):
        return [tone for operand in signal.operands for tone in tones(operand)]
    if isinstance(signal, Product):
        return [
            Carried(
                functools.reduce(operator.mul, (tone.envelope for tone in choice)),
                sum(tone.omega for tone in choice),
            )
            for choice in itertools.product(*map(tones, signal.operands))
        ]
    if isinstance(signal, Shifted):
        return [
            Carried(envelope.shift(signal.delay) * _turn(-omega * signal.delay), omega)
            for envelope, omega in tones(signal.operands[0])
        ]
    if isinstance(signal, Mapped):
        direct = tones(signal.operands[0])
        mirrored = [Carried(envelope.conj(), -omega) for envelope, omega in direct]
        if signal.part is jnp.conj:
            return mirrored
        weight = 0.5 + 0j if signal.part is jnp.real else -0.5j
        return _scaled(direct, weight) + _scaled(mirrored, weight.conjugate())
    return [Carried(signal, 0.0)]


def _scaled(parts: list[Carried], factor: complex) -> list[Carried]:
    return [Carried(envelope * factor, omega) for envelope, omega in parts]


def _turn(angle: Numbers) -> Numbers:
    return namespace(angle).exp(1j * angle)
