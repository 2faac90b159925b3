"""A limit on a layer's workspace, as users write it. The launcher imports this, so it must not use torch."""

import re
from decimal import Decimal
from typing import NamedTuple

UNITS = {
    "b": 1,
    "kb": 10**3,
    "mb": 10**6,
    "gb": 10**9,
    "tb": 10**12,
    "kib": 2**10,
    "mib": 2**20,
    "gib": 2**30,
    "tib": 2**40,
}
FORM = re.compile(rf"(?P<number>\d+\.?\d*|\.\d+) ?(?P<unit>x|{'|'.join(UNITS)})")
EXPECTED = "a positive size such as 8GB or 500MiB, or a multiple of the pair representation such as 1.5x"


class Limit(NamedTuple):
    text: str
    size: int = 0  # in bytes, if it is no multiple
    multiple: float = 0.0

    def bytes_for(self, pair_bytes: int) -> int:
        return self.size or int(self.multiple * pair_bytes)


def parse_limit(given: str | int | None, name: str = "max_workspace") -> Limit | None:
    """An int is in bytes. `name` is the argument's, for an error."""
    if given is None:
        return None
    if isinstance(given, bool) or not isinstance(given, str | int):
        raise TypeError(f"{name} is {given!r}; expected a str such as '8GB' or '1.5x', an int or None")
    text = given.strip() if isinstance(given, str) else f"{given}B"
    found = FORM.fullmatch(text.lower())
    if found is None or not (number := Decimal(found["number"])):
        raise ValueError(f"{name} is {given!r}; expected {EXPECTED}")
    if found["unit"] == "x":
        return Limit(text, multiple=float(number))
    return Limit(text, size=int(number * UNITS[found["unit"]]))


def in_words(size: int) -> str:
    unit = next((unit for unit in ("gb", "mb") if size >= UNITS[unit]), "kb")
    return f"{size / UNITS[unit]:.2f} {unit.upper()}"
