"""Which kind of device the time loop is being traced for.

A solve is traced as it is lowered, when the platform is known. So unlike `lax.platform_dependent`,
this traces only the form that is needed. Code outside a solve gets the form for a CPU.
"""

from contextlib import AbstractContextManager

import jax

# A user context is part of the key of every trace that JAX remembers.
_is_accelerator = jax.make_user_context(False)


def scope(*, accelerator: bool) -> AbstractContextManager[object]:
    """A context in which code is traced for an accelerator, or for a CPU."""
    return _is_accelerator(accelerator)


def is_accelerator() -> bool:
    return bool(_is_accelerator.value)
