"""What makes a result pleasant in a notebook: a short repr, and its rows as a DataFrame."""

from typing import TYPE_CHECKING, ClassVar

import msgspec

if TYPE_CHECKING:
    import pandas as pd

_SHOWN = 6
_LONGEST = 40


class Brief(msgspec.Struct):
    """A struct whose repr is one line: its first few plain fields, and the lengths of its lists."""

    def __repr__(self) -> str:
        given = {name: value for name, value in msgspec.structs.asdict(self).items() if value not in (None, [], "")}
        plain = [
            f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value!r}"
            for name, value in given.items()
            if isinstance(value, str | int | float) and len(str(value)) <= _LONGEST
        ]
        lists = [f"{name}=[{len(value)}]" for name, value in given.items() if isinstance(value, list)]
        return f"<{' '.join([type(self).__name__, *plain[:_SHOWN], *lists[:_SHOWN]])}>"


class Tabular(Brief):
    _ROWS: ClassVar[str] = ""  # the field that lists the rows; without one, the result is a single row

    def to_frame(self) -> "pd.DataFrame":
        """The result's rows as a pandas DataFrame. Nested keys are joined by dots."""
        import pandas as pd

        return pd.json_normalize(msgspec.to_builtins(getattr(self, self._ROWS) if self._ROWS else [self]))
