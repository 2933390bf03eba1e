"""Compiles each reply's grammar once, within the limits."""

import hashlib
import json

from server.chat.recent import Recent
from server.chat.reply.grammar import ReplyGrammar, ReplyRules, compile_reply
from server.chat.syntax.grammars.schema import check_depth
from server.chat.syntax.markers import valid_text
from server.errors import RequestError
from server.settings.chat import ChatSettings
from speculative import Vocabulary
from speculative.internal import GrammarCompiler, GrammarError

# In bytes of source. A compiled grammar takes some tens of times that, and never very little.
_CAPACITY = 2**22
_ENTRY_OVERHEAD = 2**16


class Grammars:
    """Thread-safe."""

    def __init__(self, vocabulary: Vocabulary, hidden: frozenset[int], settings: ChatSettings) -> None:
        # Making it holds the GIL for up to a second, which must not happen while streams are running.
        self._compiler = GrammarCompiler(vocabulary, hidden) if vocabulary.end_tokens else None
        self._settings = settings
        self.compiled: Recent[ReplyGrammar] = Recent(_CAPACITY)

    def get(self, rules: ReplyRules, scope: str) -> ReplyGrammar:
        form = rules.output_format
        schema, gbnf = (form.schema, form.grammar) if form else (None, None)
        param = "tools" if not form else "response_format" if gbnf is None else "grammar"
        try:
            check_depth(schema or {}, self._settings.max_schema_depth)
            described = (
                rules.tools,
                bool(form),
                schema,
                gbnf,
                rules.output_format and rules.output_format.ordered,
                rules.dialect.name,
                rules.parallel,
                rules.thinking and rules.thinking.open,
            )
            source = valid_text(json.dumps(described, ensure_ascii=False, default=dict)).encode()
            if len(source) > self._settings.max_grammar_bytes:
                raise GrammarError(f"it is over {self._settings.max_grammar_bytes} bytes (see --max-grammar-bytes)")
            key = scope, hashlib.sha256(source).digest()
            return self.compiled.get(key, len(source) + _ENTRY_OVERHEAD, lambda: self._compile(rules))
        except GrammarError as error:
            raise RequestError(f"Cannot make a grammar from `{param}`: {error}.", param=param) from None

    def _compile(self, rules: ReplyRules) -> ReplyGrammar:
        if not self._compiler:
            raise GrammarError("the model has no end token")
        try:
            return compile_reply(self._compiler, rules, self._settings.max_grammar_seconds)
        except RecursionError:
            raise GrammarError("it is nested too deeply") from None
