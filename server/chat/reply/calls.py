"""Reads the parts of one tool call. Each parser raises `MismatchError` if the text is something else."""

from collections.abc import Iterable, Mapping

from server.chat.dialects import Dialect
from server.chat.syntax.arguments.base import from_json
from server.chat.syntax.grammars.schema import Schema
from server.chat.syntax.reader import Emit, MismatchError, Parsing, Reader


def read_name(reader: Reader, dialect: Dialect, names: Iterable[str]) -> Parsing[str]:
    # What comes before a name may be white space alone.
    yield from reader.skip_space()
    yield from reader.expect(dialect.before_name.regex)
    while True:
        possible = False
        for name in names:
            end = dialect.name_end.match(reader.rest, len(name), partial=True)
            if reader.rest.startswith(name) and end and not end.partial:
                reader.take(end.end())
                return name
            possible |= bool(end and reader.rest.startswith(name)) or name.startswith(reader.rest)
        if not possible:
            raise MismatchError
        yield from reader.more()


def read_arguments(reader: Reader, dialect: Dialect, schema: Schema, emit: Emit | None = None) -> Parsing[str]:
    """The rest of the call after its name. `emit` gets the JSON as it forms."""
    fragments: list[str] = []

    def keep(fragment: str) -> None:
        fragments.append(fragment)
        if emit and fragment:
            emit(fragment)

    yield from dialect.arguments.read(reader, schema, keep)
    yield from reader.expect(dialect.close.regex)
    arguments = "".join(fragments)
    try:
        from_json(arguments)
    except ValueError:
        raise MismatchError from None
    return arguments


def read_calls(
    reader: Reader, dialect: Dialect, tools: Mapping[str, Schema], *, parallel: bool
) -> Parsing[list[tuple[str, str]]]:
    """A whole run of calls, each as its name and arguments."""
    calls = []
    yield from reader.expect(dialect.opener.regex)
    while True:
        name = yield from read_name(reader, dialect, tools)
        calls.append((name, (yield from read_arguments(reader, dialect, tools[name]))))
        if not (parallel and dialect.separator and (yield from reader.skip(dialect.separator.regex))):
            break
    yield from reader.skip(dialect.end.regex)
    return calls


def is_whole_run(text: str, dialect: Dialect, tools: Mapping[str, Schema], *, parallel: bool) -> bool:
    """Whether a reply that ended with this text would end with calls."""
    reader = Reader()
    reader.rest, reader.ended = text, True
    try:
        next(read_calls(reader, dialect, tools, parallel=parallel), None)
    except MismatchError:
        return False
    return not reader.rest.strip()
