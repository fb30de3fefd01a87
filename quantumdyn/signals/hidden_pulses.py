"""Make a survey see the pulses of a V(x, t) that is zero, or nearly so, at every point of a grid.

A survey ignores a factor that meets a zero, and hurries through the far tail of an exponential. A
barrier between two points is zero or in its tail at all of them, and steps would skip its pulse.
"""

from jax import lax

from ..scalar.program import Instruction, Program

_NEGATION = Instruction("neg", (), (), lambda x: [lax.neg(x)])
# It passes its first operand on, and a survey gives that the largest turn of all its operands.
_BARRIER = Instruction("optimization_barrier", (), (), lambda output, *pulses: [output])


def with_pulses_shown(program: Program) -> Program:
    """The same function, whose survey counts g in f(x)·g(t), and exp(g) in exp(f(x) + g(t))."""
    instructions, types = list(program.instructions), list(program.types)

    def appended(instruction: Instruction, operands: list[int], like: int) -> int:
        types.append(types[like])
        instructions.append(instruction._replace(operands=(*operands,), results=(len(types) - 1,)))
        return len(types) - 1

    # For a slot that holds f(x) + g(t), the slot of the scalar g.
    terms = {slot: slot for slot in program.smooth if not types[slot].shape}
    pulses: set[int] = set()
    for _, own in program.moving():
        name, operands, (result, *_) = own[:3]
        if not types[result].shape:
            continue
        pulses.update(slot for slot in operands if terms.get(slot) == slot)
        if any(slot in program.smooth and slot not in terms for slot in operands):
            continue
        scalars = [terms.get(slot, slot) for slot in operands]
        kept = [slot for slot in scalars if not types[slot].shape]
        if name == "exp":
            pulses.add(appended(own, kept, kept[0]))
        elif name in ("add", "sub") and len(kept) == 1:
            is_negated = name == "sub" and kept[0] == scalars[1]
            terms[result] = appended(_NEGATION, kept, kept[0]) if is_negated else kept[0]
        elif name in ("add", "sub", "neg", "mul", "div") and kept == scalars:
            terms[result] = appended(own, kept, kept[0])

    output = appended(_BARRIER, [program.output, *sorted(pulses)], program.output)
    slots = (program.variable_count, program.parameters, program.fixed, program.is_nan)
    return Program(instructions, types, *slots, output)
