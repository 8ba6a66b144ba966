"""Suggestions for misspelt names."""

import difflib
from collections.abc import Iterable


def nearest_names(word: str, candidates: Iterable[str]) -> list[str]:
    """Up to three candidates that resemble `word` in any letter case, best first.

    When none is close, the least distant one is given, so an error always has a suggestion.
    """
    spellings = {name.lower(): name for name in candidates}
    close = difflib.get_close_matches(word.lower(), spellings)
    close = close or difflib.get_close_matches(word.lower(), spellings, n=1, cutoff=0)
    return [spellings[name] for name in close]
