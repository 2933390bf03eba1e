"""A chat template, run in a sandbox: it comes with a downloaded model, so it is not trusted."""

import json
import logging
import re
import time
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from copy import deepcopy
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateSyntaxError, Undefined, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment
from jinja2.utils import Namespace

from server.settings.chat import ChatSettings
from server.text_files import LARGEST_SETTINGS_FILE, read_text
from speculative import InputError, LoadError, Vocabulary

logger = logging.getLogger(__name__)

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MAX_CPU_SECONDS = 10.0
MAX_CHARACTERS = 2**27
_MAX_REPEATS = 2**20
_DICT_ATTRIBUTES = frozenset(dir(dict))
# Jinja's braces come in pairs or with % or #, so one before a quote starts JSON.
_JSON_START = re.compile(r"""\s*(\{\s*["'“]|"\{|"chat_template")|(?m:(?s:.*)^[ \t]*"chat_template"\s*:)""")
_deadline: ContextVar[float] = ContextVar("deadline")


class TemplateError(Exception):
    """The template refused its input, or failed on it."""


class ChatTemplate:
    """Thread-safe. A template may change the values that it is given, so give it copies."""

    def __init__(self, source: str, bos: str = "", eos: str = "") -> None:
        self.source = source
        self.bos = bos
        self._eos = eos
        try:
            sandbox = _Sandbox()
            tree = sandbox.parse(source)
            # The variables that it reads, and the strings that it holds.
            self.names = frozenset(node.name for node in tree.find_all(nodes.Name))
            self.texts = frozenset(node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str))
            self._template = sandbox.from_string(tree)
        except TemplateSyntaxError as error:
            raise LoadError(f"The chat template is not valid Jinja, at line {error.lineno}: {error.message}") from None

    def render(self, variables: Mapping[str, Any]) -> str:
        _deadline.set(time.thread_time() + MAX_CPU_SECONDS)
        today = {"date_string": _format_now("%d %b %Y"), "datetime": _format_now("%b %d %Y")}
        # Firefunction's template takes its tools as this text, which it needs even with none.
        tools = variables.get("tools") if "functions" in self.names else None
        parts, size = [], 0
        try:
            functions = _to_json([tool["function"] for tool in tools], indent=4) if tools else ""
            given = {**today, "functions": functions, **variables, "bos_token": self.bos, "eos_token": self._eos}
            for part in self._template.generate(given):
                parts.append(part)
                size += len(part)
                if size > MAX_CHARACTERS:
                    raise TemplateError(f"it wrote over {MAX_CHARACTERS} characters")
        except TemplateError:
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            raise TemplateError(f"{type(error).__name__}: {error}") from error
        return "".join(parts)


def load_template(vocabulary: Vocabulary, settings: ChatSettings) -> ChatTemplate:
    bos, eos = (
        "" if token is None else vocabulary.piece(token).decode(errors="replace")
        for token in (vocabulary.bos, vocabulary.eos)
    )
    template = ChatTemplate(_choose_source(vocabulary, settings), bos, eos)
    _check_shows_user(template, settings)
    return template


def _choose_source(vocabulary: Vocabulary, settings: ChatSettings) -> str:
    if path := settings.chat_template_file:
        name = f"--chat-template-file {path}"
        try:
            source = _as_jinja(read_text(path, name, LARGEST_SETTINGS_FILE), name)
        except InputError as error:
            raise LoadError(str(error)) from None
    elif settings.chat_template:
        source = _as_jinja(settings.chat_template, "--chat-template")
    else:
        source = vocabulary.metadata.get("tokenizer.chat_template.tool_use") or vocabulary.chat_template or ""
        if not source:
            logger.warning("The model has no chat template, so ChatML is used. Give one with --chat-template-file.")
            return CHATML
    if source.strip() == "chatml":
        return CHATML
    if "{{" not in source and "{%" not in source:
        raise LoadError(
            f"The chat template {source[:40]!r} is not Jinja, and `chatml` is the only built-in name. "
            "Leave it out to use the model's own, or give --chat-template-file."
        )
    return source


def _as_jinja(text: str, name: str) -> str:
    """Any text is valid Jinja, so whatever a template was copied with would become part of each prompt."""
    if _JSON_START.match(text):
        return _from_json(text, name)
    if text.lstrip().startswith("```"):
        raise LoadError(f"{name} starts with a Markdown fence: keep only the template.")
    if "\n" not in text.strip() and re.search(r"[%}]\}\\n\s*\{[%{]", text):
        raise LoadError(f"{name} has a JSON string's escapes between its tags: give the whole JSON file instead.")
    # Blank lines that an editor left after the last statement would end each prompt.
    return text.rstrip() if text.rstrip().endswith("%}") else text


def _from_json(text: str, name: str) -> str:
    """From a `chat_template.json`, a `tokenizer_config.json`, or just the string."""
    try:
        found = json.loads(text)
    except json.JSONDecodeError as error:
        raise LoadError(f"{name}, line {error.lineno}: this is not valid JSON: {error.msg}") from None
    if isinstance(found, dict):
        found = found.get("chat_template")
    if isinstance(found, list):
        named = {str(each.get("name")): each.get("template") for each in found if isinstance(each, dict)}
        found = named.get("tool_use") or named.get("default")
    if not isinstance(found, str):
        raise LoadError(f"{name} is JSON with no template under `chat_template`.")
    return found


def _check_shows_user(template: ChatTemplate, settings: ChatSettings) -> None:
    """Otherwise the model would answer a question that it never saw."""
    text, failures = "zqquestion", []
    contents = (text, [{"type": "text", "text": text}])
    for content in contents:
        given = {"enable_thinking": True, "add_generation_prompt": True, **deepcopy(settings.chat_template_kwargs)}
        try:
            if text in template.render(given | {"messages": [{"role": "user", "content": content}]}):
                return
        except TemplateError as error:
            failures.append(str(error))
    advice = "Give another with --chat-template-file, or --chat-template chatml."
    if len(failures) < len(contents):
        raise LoadError(f"The chat template leaves out the user's message. {advice}")
    # A model's own may need variables that requests bring, and a request that lacks them is told so.
    if settings.chat_template or settings.chat_template_file:
        raise LoadError(f"The chat template fails on a user's message ({failures[0]}). {advice}")


class _GenerationTag(Extension):
    """`{% generation %}` marks what a trainer learns from. It changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(SandboxedEnvironment):
    """The dialect of Jinja that chat templates are written in, with bounds on time and size."""

    intercepted_binops = frozenset({"*", "**"})

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
        self.filters |= {"tojson": _to_json, "from_json": json.loads, "safe": _unchanged}
        self.globals |= {"raise_exception": _raise, "strftime_now": _format_now}

    def getattr(self, obj: Any, attribute: str) -> Any:
        # Nearly every look-up is one of these two, and the sandbox's general checks would triple a render's time.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is Namespace and not attribute.startswith("_") and hasattr(obj, attribute):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if time.thread_time() > _deadline.get():
            raise TemplateError(f"it ran for over {MAX_CPU_SECONDS:g} seconds")
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        sizes = [abs(side) if isinstance(side, int | float) else len(side) for side in (left, right)]
        repeats = not (isinstance(left, int | float) and isinstance(right, int | float))
        if (repeats and sizes[0] * sizes[1] > _MAX_REPEATS) or (operator == "**" and sizes[1] > 64):
            raise TemplateError(f"the result of `{operator}` is too large")
        return super().call_binop(context, operator, left, right)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes for HTML and sorts keys, which no model was trained on."""
    if isinstance(value, Undefined):
        value = None
    elif isinstance(value, Iterator):
        value = list(value)
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _unchanged(value: Any) -> Any:
    """Jinja's `safe` makes a string that HTML-escapes whatever is added to it."""
    return value


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
