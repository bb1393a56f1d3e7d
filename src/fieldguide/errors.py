"""The exception for errors in the user's input."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """An error that the user can fix, which the command line prints without a traceback.

    `UserError(problem, advice)` keeps the two apart, for a caller that quotes only `args[0]`.
    """

    def __str__(self) -> str:
        return " ".join(map(str, self.args))


def suggest_name(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the closest of `known` to `word`, or "" if none is close."""
    closest = get_close_matches(word, list(known), n=1)
    return f" Did you mean '{closest[0]}'?" if closest else ""
