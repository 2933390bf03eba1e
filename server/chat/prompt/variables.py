"""The variables that a template gets for one request."""

from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from server.chat.prompt.switches import Switches
from server.errors import RequestError
from server.request import Conversation
from server.settings.chat import ChatSettings

_BOOLEAN = TypeAdapter(bool)
# These mean the same for every template, and are translated into its own.
_COMMON = ("enable_thinking", "reasoning_effort")


def template_variables(settings: ChatSettings, conversation: Conversation, switches: Switches) -> dict[str, Any]:
    """The request's own variables come first, then its reasoning fields, then the settings."""
    own = _understood(conversation.template_kwargs, switches)
    asked = _reasoning(conversation.thinking, conversation.reasoning_effort) | own
    thinking_by_default = None if conversation.thinks_unasked else False
    variables = _preserving(settings.reasoning_preserve) | _reasoning(thinking_by_default, None)
    variables |= _understood(settings.chat_template_kwargs, switches)
    variables |= _reasoning({"on": True, "off": False}.get(settings.reasoning), None)
    variables |= _reasoning(None, None if "reasoning_effort" in asked else settings.reasoning_effort) | asked
    thinking, effort = map(variables.get, _COMMON)
    if effort is not None:
        variables |= {"reasoning_strength": effort} | switches.effort(effort)
    if thinking is False and not switches.can_stop and "reasoning_effort" not in asked:
        variables |= {name: levels[0] for name, levels in switches.efforts.items() if levels}
    if thinking is False:
        variables |= switches.off
    elif thinking:
        variables |= {name: on for name, on in switches.on.items() if effort is None or name not in switches.efforts}
    return {"enable_thinking": True} | variables | {name: own[name] for name in own if name not in _COMMON}


def _reasoning(thinking: bool | None, effort: Any) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    if effort == "none":
        variables["enable_thinking"] = False
    elif effort not in (None, "", "default"):
        variables["reasoning_effort"] = effort
    return variables if thinking is None else variables | {"enable_thinking": thinking}


def _preserving(keep: bool) -> dict[str, Any]:
    """Each family of templates has its own name for this."""
    dropping = dict.fromkeys(("clear_thinking", "drop_thinking", "truncate_history_thinking"), not keep)
    return {"preserve_reasoning": keep, "preserve_thinking": keep, "keep_past_thinking": keep, **dropping}


def _understood(given: Mapping[str, Any], switches: Switches) -> dict[str, Any]:
    """Some clients can send only text, and to a template the text `false` is true."""
    flags = {"enable_thinking", *_preserving(True), *(name for name, off in switches.off.items() if type(off) is bool)}
    variables = {name: _boolean(name, value) if name in flags else value for name, value in given.items()}
    thinking, effort = (variables.pop(name, None) for name in _COMMON)
    keep = variables.get("preserve_reasoning")
    return ({} if keep is None else _preserving(keep)) | variables | _reasoning(thinking, effort)


def _boolean(name: str, value: Any) -> bool | None:
    try:
        return None if value is None else _BOOLEAN.validate_python(value)
    except ValidationError:
        raise RequestError(
            f"The template variable `{name}` must be true or false.", param="chat_template_kwargs"
        ) from None
