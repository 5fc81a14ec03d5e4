"""Realistic stand-ins for personal values, for text that a model will be trained on.

A model would learn to write a placeholder such as <person-1>. From a stand-in that is the same throughout one
conversation and differs in the next, it learns to copy the value that it was given.
"""

import random
import re
import string
from collections.abc import Iterable
from typing import Any

from agentmem_stores.privacy.redaction import PLACEHOLDER, Redactor

_NAMES = """
    Abel Ada Aiko Alba Amir Anders Anika Arjun Asha Bianca Boris Bruno Carla Chen Clara Dario Dawit Diego Dina Edith
    Elena Emeka Erik Esme Farah Felix Fiona Greta Gustav Hana Hassan Hugo Ida Igor Imani Ines Ivan Jamal Jonas Julia
    Kamal Karin Kenji Kofi Lars Leila Lena Liam Lucia Malik Marco Maya Mei Milan Nadia Nils Noor Olga Omar Oscar Pablo
    Petra Priya Quinn Rafael Ravi Rosa Ruth Sami Selma Simon Sofia Tariq Tessa Theo Uma Vera Victor Wanda Yara Yusuf
""".split()  # noqa: SIM905
_KEPT_WORDS = frozenset(("street", "st", "road", "rd", "avenue", "ave", "lane", "drive", "suite", "apt", "user", "id"))
_ALREADY_REDACTED = {"email": "name@mail.test", "phone": "555-010-0000", "ip": "0.0.0.0", "person": "Name"}
_KINDS = ("secret", "email", "user", "number", "id", "iban", "card", "ssn", "phone", "ip", "person")
_PIECE = re.compile(r"[^\W\d_]+|\d+")
_DATE = re.compile(r"\d{4}([-/.])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2\d{4}")
_SECRET_LENGTH = 8


class StandIns:
    """Replaces the private values of one conversation.

    A value that appears in `public`, such as a support address in the prompt, is left alone.
    """

    def __init__(self, seed: str, public: str = "") -> None:
        self._redactor, self._seed, self._public = Redactor(), seed, public
        self._pieces: dict[str, str] = {}
        self._unused_names = list(_NAMES)
        self._by_placeholder: dict[str, str] = {}
        self.secrets, self.personal_values = set[str](), set[str]()

    def learn(self, value: Any) -> None:
        """Remember the sensitive fields of a text or JSON value. Call it on all turns before changing any."""
        self._redactor.learn(value)
        self._redactor.learn_other_cases()

    def learn_names(self, spellings: Iterable[str]) -> None:
        """Remember words that are part of a person's name."""
        for spelling in spellings:
            self._redactor.remember(spelling, "person")

    def text(self, text: str) -> str:
        return self._filled(self._redactor.text(text))

    def expression(self, pattern: str) -> str:
        """Replace the private values that a regular expression spells out, so that it matches their stand-ins."""
        literal, originals = literal_text(pattern), self._redactor.originals
        found = filter(originals.__contains__, re.findall(PLACEHOLDER, self._redactor.text(literal)))
        stand_ins = {originals[placeholder]: self._filled(placeholder) for placeholder in found}
        if not (changed := sorted((value for value in stand_ins if stand_ins[value] != value), key=len, reverse=True)):
            return pattern
        spelled = "|".join(
            "(" + "".join(rf"\\?{re.escape(character)}" for character in value) + ")" for value in changed
        )
        # An escape such as \b is passed over, so that its letter is not taken for the start of a word.
        return re.sub(
            rf"\\[A-Za-z]|(?:(?<!\w)|(?<=\\[A-Za-z]))(?:{spelled})(?!\w)",
            lambda match: re.escape(stand_ins[changed[match.lastindex - 1]]) if match.lastindex else match[0],
            pattern,
        )

    def value(self, value: Any) -> Any:
        """Replace the private values in a JSON value. A number stays a number."""
        if isinstance(value, dict):
            return {self.text(name): self.value(inner) for name, inner in value.items()}
        if isinstance(value, list):
            return [self.value(item) for item in value]
        if type(value) is int:
            return int(changed) if (changed := self.text(str(value))).removeprefix("-").isdecimal() else value
        return self.text(value) if isinstance(value, str) else value

    def _filled(self, text: str) -> str:
        def fill(match: re.Match[str]) -> str:
            if match[0] not in self._by_placeholder:
                self._by_placeholder[match[0]] = self._stand_in(match[0])
            return self._by_placeholder[match[0]]

        return re.sub(PLACEHOLDER, fill, text)

    def _stand_in(self, placeholder: str) -> str:
        kind, original = placeholder[1:].partition("-")[0], self._redactor.originals.get(placeholder)
        if original is None and kind not in _KINDS:  # This is markup that only looks like a placeholder.
            return placeholder
        rng = random.Random(f"{self._seed}:{(original or placeholder).casefold()}")
        if kind == "secret":
            self.secrets.add(placeholder)
            alphabet = string.digits if original and original.isdecimal() else string.ascii_lowercase + string.digits
            return "".join(rng.choices(alphabet, k=_SECRET_LENGTH))
        if original and original in self._public and re.search(rf"(?<!\w){re.escape(original)}(?!\w)", self._public):
            return original
        self.personal_values.add((original or placeholder).casefold())
        if kind == "ip":  # This range of addresses is reserved for documentation.
            return f"203.0.113.{rng.randint(1, 254)}"
        if original and _DATE.fullmatch(original):
            return re.sub(r"\d+", lambda match: _date_part(match[0], rng), original)
        shape = original or _ALREADY_REDACTED.get(kind, "000000")
        shape, at, _ = shape.partition("@")
        salt = "" if original else placeholder
        stand_in = _PIECE.sub(lambda match: self._piece(match[0], salt), shape)
        return f"{stand_in}@example.com" if at else stand_in

    def _piece(self, piece: str, salt: str) -> str:
        """A word or a number always gets the same stand-in, so that a name still matches its email address."""
        if piece.casefold() in _KEPT_WORDS:
            return piece
        if (key := salt + piece.casefold()) not in self._pieces:
            rng = random.Random(f"{self._seed}:{key}")
            if piece.isdecimal():
                stand_in = rng.choice("123456789") + "".join(rng.choices(string.digits, k=len(piece) - 1))
            elif len(piece) < 3 and piece.isascii():
                stand_in = "".join(rng.choices(string.ascii_lowercase, k=len(piece)))
            else:
                unused = [name for name in self._unused_names if name.lower() != piece.casefold()]
                stand_in = rng.choice(unused or _NAMES).lower()
                self._unused_names = [name for name in self._unused_names if name.lower() != stand_in]
            self._pieces[key] = stand_in
        stand_in = self._pieces[key]
        return stand_in.upper() if piece.isupper() else stand_in if piece.islower() else stand_in.capitalize()


def _date_part(digits: str, rng: random.Random) -> str:
    """A day of at most 12 is also a month, so the date is possible in either order."""
    return str(rng.randint(1950, 2005)) if len(digits) == 4 else f"{rng.randint(1, 12):0{len(digits)}}"


def literal_text(pattern: str) -> str:
    """Return the text that a regular expression spells out, with a space for each escape that stands for a class."""
    return re.sub(r"(?s)\\(\W)|\\\w", lambda match: match[1] or " ", pattern)
