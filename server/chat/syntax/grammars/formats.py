"""String formats, as patterns, for the grammar and for the check.

Each takes all that the standard, pydantic or zod takes. A narrower one would make the model change a value that it
copies, or invent a part, such as a time zone.
"""

_HEX = "[0-9a-fA-F]"
_LEAP_PAIR = "(?:0[48]|[2468][048]|[13579][26])"
_MONTH_AND_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:[0-9]{{4}}-{_MONTH_AND_DAY}|(?:[0-9]{{2}}{_LEAP_PAIR}|(?:00|{_LEAP_PAIR})00)-02-29)"
_HOUR, _MINUTE = "(?:[01][0-9]|2[0-3])", "[0-5][0-9]"
_TIME = f"{_HOUR}:{_MINUTE}(?::(?:{_MINUTE}|60)(?:[.,][0-9]+)?)?(?:[zZ]|[+-]{_HOUR}(?::?{_MINUTE})?)?"
_AMOUNT = "[0-9]+(?:[.,][0-9]+)?"
_BYTE = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_BYTE}(?:\.{_BYTE}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"
_TAIL = f"(?:{_GROUP}|{_IPV4})"
_SHORTENED = f"(?:{_GROUP}(?::{_GROUP}){{0,6}})?::(?:(?:{_GROUP}:){{0,6}}{_TAIL})?"
_IPV6 = f"(?:{_GROUP}:){{6}}(?:{_GROUP}:{_GROUP}|{_IPV4})|{_SHORTENED}"
_LETTER = "a-zA-Z0-9\xa1-\U0010ffff"
_LABEL = f"[{_LETTER}](?:[{_LETTER}-]*[{_LETTER}])?"
_HOST = rf"{_LABEL}(?:\.{_LABEL})*"
_ATOM = f"[{_LETTER}_!#$%&'*+/=?^`{{|}}~-]+"


def _uuid(version: str, variant: str) -> str:
    groups = f"{_HEX}{{8}}", f"{_HEX}{{4}}", f"{version}{_HEX}{{3}}", f"{variant}{_HEX}{{3}}", f"{_HEX}{{12}}"
    return f"(?:urn:uuid:)?{'-'.join(groups)}|{''.join(groups)}"


FORMATS = {
    name: f"^(?:{whole})$"
    for name, whole in {
        "date": _DATE,
        "time": _TIME,
        "date-time": f"{_DATE}(?:[tT _]{_TIME})?",
        "duration": (
            f"[+-]?(?:P(?:(?:{_AMOUNT}[YMWD])+|(?:{_AMOUNT}[YMWD])*T(?:{_AMOUNT}[HMS])+)"
            rf"|[0-9]+ ?(?:d|days?)|(?:[0-9]+ ?(?:d|days?),? ?)?[0-9]+:{_MINUTE}(?::{_MINUTE}(?:\.[0-9]+)?)?)"
        ),
        "email": rf'(?:{_ATOM}(?:\.{_ATOM})*|"(?:[ !#-\[\]-~]|\\[ -~])*")@(?:{_HOST}|\[(?:{_IPV4}|IPv6:(?:{_IPV6}))\])',
        "hostname": rf"{_HOST}\.?",
        "ipv4": _IPV4,
        "ipv6": f"(?:{_IPV6})(?:%[a-zA-Z0-9_.-]+)?",
        "uri": "[a-zA-Z][a-zA-Z0-9+.-]*:[ -~\xa0-\U0010ffff]*",
        "uuid": _uuid(_HEX, _HEX),
        **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "12345678"},
    }.items()
}
