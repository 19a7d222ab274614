"""The English that the `math` reward knows: units, numbers, and the words that change what an answer says."""

import re


def _words(text: str) -> list[str]:
    return text.split()


HEDGES = frozenset(_words("or maybe perhaps possibly alternatively"))
BOUNDS = frozenset(_words("not isn't than least most"))
"""Before a number, these make it something other than the answer."""
SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
NUMBERS = {
    word: number
    for number, word in enumerate(_words("zero one two three four five six seven eight nine ten eleven twelve"))
}
UNIT_LETTERS = frozenset("mgshlLNJVWK")
_UNIT_NAMES = """
    mm millimeter millimetre, cm centimeter centimetre, m meter metre, km kilometer kilometre, inch inches,
    ft foot feet, yd yard, mi mile, mg milligram, g gram, kg kilogram, lb pound, oz ounce, ml milliliter millilitre,
    l liter litre, gal gallon, ms millisecond, s sec second, min minute, h hr hour, day, week, month, yr year,
    usd dollar, cent, eur euro, deg degree, rad radian, mph mile, kph kmh km, am, pm,
    hz hertz, khz, mhz, ghz, kj, kw, kwh, kpa, ev, mol mole, cal calorie, kcal, kb, mb, gb
"""
UNITS: dict[str, str] = {}
"""A standard name for each spelling of a common unit. Other words after a number count as units too, unchecked."""
for _names in map(_words, _UNIT_NAMES.split(",")):
    _standard = next((UNITS[name] for name in _names if name in UNITS), _names[0])
    UNITS |= dict.fromkeys([*_names, *(f"{name}s" for name in _names if len(name) > 1)], _standard)

_ALTERNATIVES = """
    january february march april may june july august september october november december,
    monday tuesday wednesday thursday friday saturday sunday, bc ad, increase decrease, profit loss, even odd,
    north south east west northeast northwest southeast southwest, clockwise counterclockwise, maximum minimum
"""
ALTERNATIVES = [frozenset(_words(names)) for names in _ALTERNATIVES.split(",")]
"""Words beside a number that exclude each other: "March 5" is not "April 5"."""

_SHORT_WORDS = frozenset(
    _words("am an as at be by do go he if in is it me mr my no of oh ok on or rs so sq to up us we")
)


def is_word(letters: str) -> bool:
    """Whether these letters look like a word, such as "no" or "Monday", and not like the product xy or abc."""
    lower = letters.lower()
    if not letters.isascii():
        return len(letters) > 1 or not re.match("[\u0370-\u03ff]", letters)  # a lone Greek letter is a variable
    if len(letters) <= 2:
        return lower in _SHORT_WORDS
    return bool(re.search("[aeiouy]", lower)) and not "abcdef".startswith(lower) and not re.fullmatch("[u-z]+", lower)
