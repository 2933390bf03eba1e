"""Writes a value in any of the ways in which a model might."""

import json
import string
from decimal import Decimal

from server.chat.syntax.arguments.bare_keys import BareKeys
from server.chat.syntax.arguments.keywords import Keywords
from server.chat.syntax.arguments.tagged import Tagged

_SPACES = ["", "", "", " ", "  ", "\t", "\n", "\n    ", "\r\n\t"]
_PLAIN = string.ascii_letters + string.digits + " _-."


class Speller:
    """Chooses at random the order of keys, the white space, the escapes and the form of numbers."""

    def __init__(self, random):
        self.random = random

    def value(self, value, bare=None):
        """`bare` is the syntax, if it is not JSON."""
        if isinstance(value, dict):
            pairs = [
                f"{bare.write_key(key) if bare else self.string(key) + self.space()}:{self.spaced(item, bare)}"
                for key, item in self.shuffled(value)
            ]
            return "{" + (",".join(self.space() + pair for pair in pairs) or self.space()) + "}"
        if isinstance(value, list):
            return f"[{','.join(self.spaced(item, bare) for item in value) or self.space()}]"
        if isinstance(value, str):
            return bare.write_value(value) if bare else self.string(value)
        return json.dumps(value) if value is None or isinstance(value, bool) else self.number(value)

    def call(self, dialect, name, arguments):
        syntax = dialect.arguments
        if isinstance(syntax, Tagged):
            written = "".join(self.tag(syntax, key, item) for key, item in self.shuffled(arguments))
        elif isinstance(syntax, Keywords):
            written = ",".join(
                f"{self.space()}{key}={self.spaced(item, None)}" for key, item in self.shuffled(arguments)
            )
            written = written.rstrip()
        else:
            written = self.value(arguments, syntax if isinstance(syntax, BareKeys) else None)
        example = {"k": "v"}
        return dialect.write([(name, example)]).replace(syntax.write(example), written)

    def tag(self, syntax, key, value):
        if isinstance(value, str):
            return syntax.write({key: value})
        return self.value(value).join(syntax.write({key: 987654321}).split("987654321"))

    def shuffled(self, members):
        return self.random.sample(list(members.items()), len(members))

    def space(self):
        return self.random.choice(_SPACES)

    def spaced(self, value, bare):
        return self.space() + self.value(value, bare) + self.space()

    def string(self, text):
        return f'"{"".join(map(self.character, text))}"'

    def character(self, character):
        units = character.encode("utf-16-be").hex(" ", 2).split()
        escapes = ["".join(f"\\u{case(unit)}" for unit in units) for case in (str.lower, str.upper)]
        usual = json.dumps(character, ensure_ascii=False)[1:-1]
        return self.random.choice([usual] + escapes * (character not in _PLAIN) + ["\\/"] * (character == "/"))

    def number(self, value):
        exact = Decimal(repr(value))
        forms = [repr(value), f"{exact:f}"]
        if isinstance(value, float):
            forms.append(f"{exact:f}0" if value % 1 else f"{exact:.2f}")
        if value % 1 or len(exact.normalize().as_tuple().digits) == 1:
            digits, _, power = f"{exact.normalize():e}".partition("e")
            forms += [f"{digits}e{int(power)}", f"{digits}E{int(power):+03}"]
        return self.random.choice(forms)
