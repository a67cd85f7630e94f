"""Classify the text of one cell: missing value, number, date or total."""

import re
from collections.abc import Callable, Mapping
from functools import cache

from babel.dates import get_day_names, get_month_names

LANGUAGES = ("en", "de", "fr", "es", "it", "pt", "nl")
_US_ZONES = {"est": -5, "edt": -4, "cst": -6, "cdt": -5, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7}
UTC_OFFSET_HOURS = {"z": 0, "utc": 0, "gmt": 0, "bst": 1, "cet": 1, "cest": 2, "eet": 2, "eest": 3} | _US_ZONES
FULL_WIDTH_TO_ASCII = {code + 0xFEE0: code for code in range(0x21, 0x7F)}
WORD = re.compile(r"[^\W\d_]+")
YEAR = r"(?:1[89]|2[01])\d\d"

_MISSING = re.compile(
    r"(?i:[-–—−.…?:*#_/·†‡~!()\[\] ]*|#?n/?a|n\.a\.|<na>|-?nan|nat|null|none|nil|missing|\\n"
    r"|: ?@?[a-z]{1,3}|[\[(](?:[a-z]|na)[\])])"  # statistical agencies' flags: `: c`, `[x]`, `(D)`
)
# The patterns for numbers are valid in both `re` and Arrow's RE2.
_SPACE = "[ \u00a0\u202f\u2009]"
_UNITS = (
    rf"(?i:{_SPACE}|(?:us|r|c|a|ca|au|nz|hk)?[$]|[€£¥₹₩₽₺₪฿%]|usd|eur|gbp|chf|jpy|cad|aud|inr|sek|nok|dkk|pln|kr\.?"
    "|zł|kč)*"
)
# Eurostat's flags come in alphabetical order, which `dec` and `feb` do not.
_STATUS_FLAG = rf"(?:{_SPACE}(?:b?c?d?e?f?i?p?r?s?u?|n)|{_SPACE}?(?:[prePRE]|[*†‡]+|[\[(][a-zA-Z]{{1,3}}[\])]))"


def _build_number_pattern(decimal: str) -> str:
    """Return the pattern of a formatted number with this decimal mark, such as `(1,234.5)`, `<1` or `$60.5K`."""
    separator = f"(?:{_SPACE}|['’{',' if decimal == '.' else '.'}])"
    integer = f"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{separator}[0-9]{{2,3}})*{separator}[0-9]{{3}})"  # 12,34,567 in India
    return (
        f"^'?(?P<prefix>(?:[<>≤≥]=?)?{_UNITS}[-−–+(]?{_UNITS})"
        f"(?P<digits>{integer}(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+|(?i:inf|infinity))"
        f"(?:[eE][+]?(?P<exponent>-?[0-9]{{1,3}}))?(?P<scale>{_SPACE}?(?:[kKMBT]|[mb]n))??"
        f"(?P<suffix>{_UNITS}[-−–)]?{_UNITS}){_STATUS_FLAG}?$"
    )


NUMBER_PATTERNS = {mark: re.compile(_build_number_pattern(mark)) for mark in ".,"}
# Tenors, sizes and age groups: `3M`, `2T`, `<18`.
_NUMBER_LIKE_LABEL = re.compile(r"[<>≤≥]=?\s?(?!1$)\d+\w?|\d+[a-zA-Z]")
_DATE_SHAPE = re.compile(r"\d{4}|\d[-/:]\d|\d\.\d+\.\d|q[1-4]\W+\d\d")
_DATE_WORDS = {"q", "w", "m", "t", "h", "am", "pm", "at", "of", "de", "st", "nd", "rd", "th", "week", "wk", "kw"}
_TOTAL = re.compile(r"(.*\s)?((grand|sub)?[ -]?total[es]?|sum|summe|gesamt\w*|insgesamt|totaal|average|mean)\b.*|all")


@cache
def get_month_numbers() -> dict[str, int]:
    return {"sept": 9, "mrz": 3, "mär": 3} | _load_names(get_month_names)


@cache
def get_weekday_names() -> dict[str, int]:
    return _load_names(get_day_names)


def _load_names(get_names: Callable[..., Mapping[int, str]]) -> dict[str, int]:
    """Map the lower-case names and abbreviations of months or weekdays, in all `LANGUAGES`, to their numbers."""
    tables = (get_names(width, locale=language) for language in LANGUAGES for width in ("wide", "abbreviated"))
    return {name.lower().rstrip("."): number for names in tables for number, name in names.items()}


def is_missing(text: str) -> bool:
    return _MISSING.fullmatch(text) is not None


def is_parsable_number(text: str) -> bool:
    text = text if text.isascii() else text.translate(FULL_WIDTH_TO_ASCII)
    return bool(NUMBER_PATTERNS["."].match(text) or NUMBER_PATTERNS[","].match(text))


def is_number(text: str) -> bool:
    """Return whether `text` is a number even without context: `60.5K` is, but `3M` may be a label."""
    return is_parsable_number(text) and not _NUMBER_LIKE_LABEL.fullmatch(text)


def is_date(text: str) -> bool:
    """Return whether `text` has the shape of a date or a time of day, valid or not."""
    text = text.lower()
    words = set(WORD.findall(text))
    months = words & get_month_numbers().keys()
    if text.startswith("#"):  # an order number
        return False
    if words - months - _DATE_WORDS - get_weekday_names().keys() - UTC_OFFSET_HOURS.keys():
        return False
    return re.search(r"\d" if months else _DATE_SHAPE, text) is not None


def is_total(text: str) -> bool:
    return _TOTAL.fullmatch(text.lower()) is not None


def parse_month(text: str) -> int | None:
    """Return the first month (1..12) of a period label without a year: `Mar`, `M03`, `Q2`."""
    text = text.lower().rstrip(".")
    if match := re.fullmatch(r"q([1-4])|m(0?[1-9]|1[0-2])", text):
        return 3 * int(match[1]) - 2 if match[1] else int(match[2])
    return get_month_numbers().get(text)
