import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.text import Text

console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)


@contextmanager
def stage(title: str) -> Iterator[Callable[[str], None]]:
    """Shows a spinner on a terminal, or logs the start and the end. Yields a function that shows a detail."""
    began = time.monotonic()
    if not console.is_terminal:
        console.print(f"{title} ...")
    with console.status(Text(title)) as status:
        yield lambda detail: status.update(Text(f"{title}: {detail}"))
    console.print(f"{title}: done in {time.monotonic() - began:.1f} s")
