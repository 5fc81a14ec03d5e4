"""Realistic stand-ins for personal values, for text that a model will be trained on.

A model would learn to write a placeholder such as <person-1>. From a stand-in that is the same throughout one
conversation and differs in the next, it learns to copy the value that it was given.
"""

import random
import re
import string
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
_SECRET_LENGTH = 8


class StandIns:
    """Replaces the private values of one conversation.

    A value that appears in `public`, such as a support address in the prompt, is left alone.
    """

    def __init__(self, seed: str, public: str = "") -> None:
        self._redactor, self._seed, self._public = Redactor(), seed, public
        self._pieces: dict[str, str] = {}
        self.secrets, self.personal_values = set[str](), set[str]()

    def learn(self, value: Any) -> None:
        """Remember the sensitive fields of a text or JSON value. Call it on all turns before changing any."""
        self._redactor.learn(value)
        self._redactor.learn_other_cases()

    def text(self, text: str) -> str:
        return self._filled(self._redactor.text(text))

    def value(self, value: Any) -> Any:
        """Replace the private values in a JSON value. Keys are kept, and a number stays a number."""
        if isinstance(value, dict):
            return {name: self.value(inner) for name, inner in value.items()}
        if isinstance(value, list):
            return [self.value(item) for item in value]
        if type(value) is int:
            return int(changed) if (changed := self.text(str(value))).removeprefix("-").isdecimal() else value
        return self.text(value) if isinstance(value, str) else value

    def _filled(self, text: str) -> str:
        return re.sub(PLACEHOLDER, lambda match: self._stand_in(match[0]), text)

    def _stand_in(self, placeholder: str) -> str:
        kind, original = placeholder[1:].partition("-")[0], self._redactor.originals.get(placeholder)
        if original is None and kind not in _KINDS:  # This is markup that only looks like a placeholder.
            return placeholder
        rng = random.Random(f"{self._seed}:{(original or placeholder).casefold()}")
        if kind == "secret":
            self.secrets.add(placeholder)
            alphabet = string.digits if original and original.isdecimal() else string.ascii_lowercase + string.digits
            return "".join(rng.choices(alphabet, k=_SECRET_LENGTH))
        if original and re.search(rf"(?<!\w){re.escape(original)}(?!\w)", self._public):
            return original
        self.personal_values.add((original or placeholder).casefold())
        if kind == "ip":  # This range of addresses is reserved for documentation.
            return f"203.0.113.{rng.randint(1, 254)}"
        shape = original or _ALREADY_REDACTED.get(kind, "000000")
        shape, at, _ = shape.partition("@")
        salt = "" if original else placeholder
        return _PIECE.sub(lambda match: self._piece(match[0], salt), shape) + "@example.com" * bool(at)

    def _piece(self, piece: str, salt: str) -> str:
        """A word or a number always gets the same stand-in, so that a name still matches its email address."""
        if piece.casefold() in _KEPT_WORDS:
            return piece
        if (key := salt + piece.casefold()) not in self._pieces:
            rng, taken = random.Random(f"{self._seed}:{key}"), {piece.casefold(), *self._pieces.values()}
            if piece.isdecimal():
                stand_in = rng.choice("123456789") + "".join(rng.choices(string.digits, k=len(piece) - 1))
            elif len(piece) < 3 and piece.isascii():
                stand_in = "".join(rng.choices(string.ascii_lowercase, k=len(piece)))
            else:
                stand_in = rng.choice([name for name in _NAMES if name.lower() not in taken] or _NAMES).lower()
            self._pieces[key] = stand_in
        stand_in = self._pieces[key]
        return stand_in.upper() if piece.isupper() else stand_in if piece.islower() else stand_in.capitalize()
