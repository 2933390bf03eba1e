"""The grammar of a whole reply: an optional thought, then calls or a formatted answer."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from server.chat.dialects import Dialect, Thinking
from server.chat.syntax.arguments.base import to_json
from server.chat.syntax.frames import SPACE, escape
from server.chat.syntax.grammars.effort import check_cost, stop_if_late, time_limit
from server.chat.syntax.grammars.gbnf import translate_gbnf
from server.chat.syntax.grammars.lark import Lark, literal, pattern
from server.chat.syntax.grammars.schema import Schema, reduce_schema
from server.chat.syntax.grammars.values import Json, Values
from server.chat.syntax.markers import valid_text
from server.request import OutputFormat
from speculative.internal import GrammarCompiler, GrammarError, Matcher

logger = logging.getLogger(__name__)

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class ReplyRules:
    dialect: Dialect
    # The parameters of each tool that may be called.
    tools: Mapping[str, Mapping[str, Any]]
    parallel: bool = True
    output_format: OutputFormat | None = None
    # How a thought is written, if one may come first.
    thinking: Thinking | None = None


@dataclass(frozen=True)
class ReplyGrammar:
    start: Matcher
    schemas: Mapping[str, Schema]


def compile_reply(compiler: GrammarCompiler, rules: ReplyRules, seconds: float) -> ReplyGrammar:
    """A tool that is too large to compile keeps only its names and types. Such a format raises `GrammarError`."""

    def compiled(rules: ReplyRules, schemas: Mapping[str, Schema]) -> tuple[Matcher, dict[str, set[str]]]:
        lark, loosened, keys = _reply(rules, schemas)
        # The real compile takes as long again.
        check_cost(lark, seconds / 2)
        return compiler.compile(lark, keys), loosened

    with time_limit(seconds):
        schemas = {name: tool_schema(parameters) for name, parameters in rules.tools.items()}
        try:
            start, loosened = compiled(rules, schemas)
        except GrammarError:
            if not schemas:
                raise
            schemas = {name: _workable(compiled, rules, name, schema) for name, schema in schemas.items()}
            start, loosened = compiled(rules, schemas)
    for subject, keywords in loosened.items():
        if keywords:
            logger.info("The grammar of %s does not hold in full: %s", subject, ", ".join(sorted(keywords)))
    return ReplyGrammar(start, schemas)


def tool_schema(parameters: Mapping[str, Any]) -> Schema:
    schema = reduce_schema(parameters or _NO_ARGUMENTS, lenient=True)
    if schema.root.get("properties") == {} and schema.root.keys() <= {"type", "properties", "required"}:
        return schema if schema.root.get("required") else reduce_schema(_NO_ARGUMENTS)
    return schema


def _workable(
    compiled: Callable[[ReplyRules, Mapping[str, Schema]], object], rules: ReplyRules, name: str, schema: Schema
) -> Schema:
    alone = replace(rules, output_format=None, thinking=None)
    for candidate in (schema, reduce_schema(rules.tools[name], types_only=True, lenient=True)):
        stop_if_late()
        try:
            compiled(alone, {name: candidate})
        except GrammarError:
            continue
        return candidate
    return Schema({"type": "object"}, {}, frozenset({"everything"}))


def _reply(rules: ReplyRules, schemas: Mapping[str, Schema]) -> tuple[str, dict[str, set[str]], list[str]]:
    """The grammar, what it does not enforce, and the keys that a formatted answer must have."""
    lark, thinking = Lark(), rules.thinking
    loosened = {f"the tool {name!r}": {*schema.loosened, *schema.faults} for name, schema in schemas.items()}
    bodies = []
    keys: list[str] = []
    if schemas:
        bodies.append(_calls(lark, rules, schemas, list(loosened.values())))
    if rules.output_format:
        answer, keys = _formatted(lark, rules.output_format, loosened.setdefault("the response format", set()))
        bodies.append(f"{pattern(thinking.answer.tight_pattern) if thinking else ''} {answer}")
    start = lark.one_of(bodies)
    if thinking:
        opening, resume = pattern(rf"\n?{escape(thinking.open)}"), literal(thinking.resume.text)
        newlines = "" if resume else pattern(r"\n{1,4}") + "?"
        # Some templates leave it to the model to begin its first message.
        begin = f"{resume}?" if resume else ""
        start = f"{begin} ({opening} {lark.text_before(thinking.close)} {resume} {newlines})? {start}"
    return lark.text(start), loosened, keys


def _calls(lark: Lark, rules: ReplyRules, schemas: Mapping[str, Schema], loosened: list[set[str]]) -> str:
    dialect = rules.dialect
    named = [
        f"{pattern(dialect.before_name.pattern + escape(name) + dialect.after_name.tight_pattern)} "
        + dialect.arguments.grammar(lark, schema, keywords)
        for (name, schema), keywords in zip(schemas.items(), loosened, strict=True)
    ]
    call = lark.rule(f"{lark.one_of(named)} {pattern(dialect.close.pattern)}")
    first = f"{pattern(dialect.opener.pattern)} {call}"
    if not (dialect.separator and rules.parallel):
        return f"{first} {pattern(dialect.end.pattern)}"
    # A model that ends its calls with a newline must not be driven into another call by it.
    return f"{first} ({pattern(dialect.separator.pattern)} {call})* {pattern(f'{dialect.end.pattern}{SPACE}?')}"


def _formatted(lark: Lark, output_format: OutputFormat, loosened: set[str]) -> tuple[str, list[str]]:
    if output_format.grammar is not None:
        return translate_gbnf(lark, output_format.grammar), []
    schema = reduce_schema({"type": "object"} if output_format.schema is None else output_format.schema)
    if schema.faults:
        raise GrammarError(schema.faults[0])
    loosened |= schema.loosened
    if not (options := schema.alternatives(schema.root)):
        raise GrammarError("no value fits the schema")
    values = Values(lark, schema, Json(), loosened, ordered=output_format.ordered)
    return values.any_of(options), [valid_text(to_json(key))[1:-1] for key in values.required_keys]
