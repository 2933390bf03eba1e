"""The benchmark's inputs: one TOML file for each category, and the long prefix that makes a case deep.

A file holds `[[case]]` tables. A case has a `name` and one or more `[[case.turn]]` tables, whose keys are:

- `prompt`: the user's message;
- `path` and `file`, optional: a file that is shown before the prompt with line numbers, as an agent's tool shows it;
- `edit = true`, optional: the reply is an edit call, under `EDIT_SCHEMA`;
- `max_tokens`, optional: it may also stand once, at the top of the file.

A `temperature` at the top of the file has its replies sampled, with a fixed seed.
"""

import json
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from server.bench.errors import BenchError
from server.bench.traces.values import read_values

BUILT_IN = Path(__file__).parent
# The category of requests that a harness has really sent.
AGENT = "agent"
CATEGORIES = ("rewrite", "edit", "extract", "code", "story", "sampled", "run")
Depth = Literal["shallow", "deep"]
DEPTHS: tuple[Depth, ...] = ("shallow", "deep")

EDIT_SCHEMA = {
    "type": "object",
    "properties": {"path": {"type": "string"}, "old_string": {"type": "string"}, "new_string": {"type": "string"}},
    "required": ["path", "old_string", "new_string"],
    "additionalProperties": False,
}
_EDIT_RULES = (
    'Reply with one JSON object. "path" is the path of the file. "old_string" is the code to replace, copied exactly '
    'from the file, without the line numbers. "new_string" is the same code with the change made.'
)
_OWN_FIELDS = ("model", "max_tokens", "max_completion_tokens")
# So that one sampled reply that rambles does not decide a run.
_RECORDED_TOKENS = 1024
_SYSTEM = "You are a careful assistant. Do exactly what the user asks."


@dataclass(frozen=True)
class Turn:
    prompt: str
    max_tokens: int
    edit: bool = False
    # The prompt is a whole request, as JSON.
    recorded: bool = False
    temperature: float = 0


@dataclass(frozen=True)
class Case:
    category: str
    name: str
    turns: tuple[Turn, ...]


class _TurnTable(BaseModel):
    model_config = ConfigDict(extra="forbid")
    prompt: str = Field(min_length=1)
    path: str = ""
    file: str = ""
    edit: bool = False
    max_tokens: int | None = Field(None, ge=2)


class _CaseTable(BaseModel):
    model_config = ConfigDict(extra="forbid")
    name: str = Field(min_length=1)
    turn: list[_TurnTable] = Field(min_length=1)


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid")
    max_tokens: int = Field(256, ge=2)
    temperature: float = Field(0, ge=0, allow_inf_nan=False)
    case: list[_CaseTable] = Field(min_length=1)


def load_cases(category: str, folder: Path = BUILT_IN) -> tuple[Case, ...]:
    path = folder / f"{category}.toml"
    try:
        file = _File.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except ValidationError as error:
        first = error.errors()[0]
        raise BenchError(f"{path}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    except (OSError, ValueError) as error:
        raise BenchError(f"cannot read {path}: {error}") from None
    if len({case.name for case in file.case}) < len(file.case):
        raise BenchError(f"{path}: two cases have the same name")
    return tuple(Case(category, case.name, tuple(_turn(table, file) for table in case.turn)) for case in file.case)


def load_recorded(path: Path) -> Case:
    """A harness's chat requests, in the order in which it sent them."""
    turns = []
    for line, body in read_values(path):
        if not isinstance(body, dict) or not isinstance(body.get("messages"), list):
            raise BenchError(f'{path}, line {line}: expected a chat request, with "messages"')
        body = {name: value for name, value in body.items() if name not in _OWN_FIELDS}
        turns.append(Turn(json.dumps({"seed": 0} | body), _RECORDED_TOKENS, recorded=True))
    if not turns:
        raise BenchError(f"{path} holds no request")
    return Case(AGENT, path.stem, tuple(turns))


def _turn(table: _TurnTable, file: _File) -> Turn:
    parts = [table.prompt.strip()]
    if table.file:
        lines = (f"{number:>4}\t{line}" for number, line in enumerate(table.file.splitlines(), 1))
        parts.insert(0, "\n".join([f"Contents of {table.path}:", *lines]))
    if table.edit:
        parts.append(_EDIT_RULES)
    return Turn("\n\n".join(parts), table.max_tokens or file.max_tokens, table.edit, temperature=file.temperature)


def background() -> str:
    """Over 2,000 tokens of notes, as an agent's system prompt has. No case quotes them, so they only add depth."""
    return (BUILT_IN / "background.md").read_text(encoding="utf-8")


def system_prompt(depth: Depth) -> str:
    return _SYSTEM if depth == "shallow" else f"{background()}\n{_SYSTEM}"


def request_body(case: Case, depth: Depth, replies: Sequence[str] = ()) -> dict[str, Any]:
    """The chat request for the turn that follows `replies`, which are the model's own earlier ones.

    A recorded one has its own history and sampling.
    """
    turn = case.turns[len(replies)]
    if turn.recorded:
        return {**json.loads(turn.prompt), "max_tokens": turn.max_tokens}
    messages = [{"role": "system", "content": system_prompt(depth)}]
    for earlier, reply in zip(case.turns, replies, strict=False):
        messages += [{"role": "user", "content": earlier.prompt}, {"role": "assistant", "content": reply}]
    messages.append({"role": "user", "content": turn.prompt})
    body: dict[str, Any] = {"messages": messages, "temperature": turn.temperature, "max_tokens": turn.max_tokens}
    if turn.temperature:
        body["seed"] = 0
    if turn.edit:
        # Not `tools`: a server may drop those for a model whose template has none.
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "edit", "schema": EDIT_SCHEMA}}
    return body
