"""The errors that a config can cause."""

from collections.abc import Iterable

from mixedprec.formats import nearest_names


class ConfigError(ValueError):
    """A config that can't be read, or that asks for something impossible."""


class NoMatchError(ValueError):
    """A rule that would round nothing, or that can't see the ops it would have to round."""


class FieldError(ConfigError):
    """A `ConfigError` that says what is at fault, so that a file's reader can find its line."""

    def __init__(self, message: str, field: str = "", value: str = "", rule: int | None = None):
        super().__init__(message)
        self.field = field
        self.value = value
        self.rule = rule


def suggestion(word: str, candidates: Iterable[str]) -> str:
    """Returns " Did you mean ...?" with the candidates nearest to `word`, or "" for none."""
    nearest = nearest_names(word, sorted(candidates))
    return f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""
