"""The progress bar of long runs."""

from typing import Any

_SECONDS_BEFORE_THE_BAR = 2.0


def progress_bar(total: int, unit: str, progress: bool | None, done: int = 0) -> Any:
    """A bar that is shown at once, never, or (for None) once the run has taken a while."""
    from tqdm import tqdm

    delay = 0.0 if progress else _SECONDS_BEFORE_THE_BAR
    return tqdm(total=total, initial=done, unit=unit, delay=delay, disable=progress is False)
