"""A progress bar that shows only on a terminal, and only once a run has proved to be long."""

from typing import Any


def progress(task: str, unit: str, total: int | None = None) -> Any:
    from tqdm import tqdm  # Here, to keep `import mixedprec` quick.

    return tqdm(desc=task, unit=f" {unit}", total=total, disable=None, delay=1, leave=False)
