"""Show a progress bar on standard error, and disable those of transformers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm.auto import tqdm
from transformers.utils.logging import set_tqdm_hook

SECONDS_BEFORE_BAR = 1


@contextmanager
def show_progress(total: int, description: str = "Forecasting") -> Iterator[Callable[[int], object]]:
    """A function to call with each count of finished items. The bar shows on a terminal, and only for long work."""
    layout = "{desc} {percentage:3.0f}%|{bar}| {n:,}/{total:,} [{remaining} left]"
    with tqdm(
        total=total, desc=description, bar_format=layout, delay=SECONDS_BEFORE_BAR, leave=False, disable=None
    ) as bar:
        yield bar.update


@contextmanager
def disable_progress_bars() -> Iterator[None]:
    """Without the progress bar that transformers draws at each load and save."""
    previous = set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": True}))
    try:
        yield
    finally:
        set_tqdm_hook(previous)
