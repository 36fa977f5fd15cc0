"""The `include` and `exclude` patterns, which mean what they do on the command line."""

import fnmatch
import warnings
from collections.abc import Collection, Iterable, Sequence


def _split(patterns: str | Sequence[str]) -> Sequence[str]:
    if not isinstance(patterns, Iterable):
        raise TypeError(f"include and exclude take a pattern or a list of them, not {patterns!r}")
    return patterns.split(",") if isinstance(patterns, str) else patterns


def _matches(patterns: Sequence[str], name: str) -> bool:
    return any(fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns)


class Selection:
    def __init__(self, include: str | Sequence[str], exclude: str | Sequence[str]):
        self._include, self._exclude = _split(include), _split(exclude)

    def __call__(self, name: str) -> bool:
        return _matches(self._include, name) and not _matches(self._exclude, name)

    def warn_of_unmatched(self, names: Collection[str]) -> None:
        for pattern in filter(None, (*self._include, *self._exclude)):
            if not any(_matches([pattern], name) for name in names):
                warnings.warn(f"the pattern {pattern!r} matches no layer", stacklevel=3)
