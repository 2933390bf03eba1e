"""What each coding agent needs in order to use a server."""

import json
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# A configuration names this variable and never holds the key, so it is safe to commit or paste.
KEY_VARIABLE = "FORERUN_API_KEY"
_HOUR_MS = 3_600_000
PI_PROTOCOLS = {"chat": "openai-completions", "responses": "openai-responses", "messages": "anthropic-messages"}


@dataclass(frozen=True)
class Endpoint:
    # With no `/v1`.
    url: str
    model: str
    context: int
    needs_key: bool = False
    # A harness sends images only to a model that it has been told can read them.
    reads_images: bool = False
    # Nor does it let the user choose the effort, or turn thinking off, for a model that it believes cannot think.
    thinks: bool = False
    # Only pi has a choice.
    protocol: str = "chat"

    @property
    def output(self) -> int:
        """Harnesses keep this much of the context free for the reply. With all of it, opencode compacts for ever."""
        return min(self.context // 4, 32768)


@dataclass(frozen=True)
class Setup:
    text: str
    # What to do with the text.
    placing: str
    command: str
    # A second file that the harness needs: its path, and one line of JSON to merge into it.
    companion: tuple[str, str] | None = None


def pi(server: Endpoint) -> Setup:
    model = {"id": server.model, "contextWindow": server.context, "maxTokens": server.output}
    model |= {"input": ["text", "image"]} if server.reads_images else {}
    # With no word for "off", pi sends no effort at all, and the model thinks.
    model |= {"reasoning": True, "thinkingLevelMap": {"off": "none"}} if server.thinks else {}
    provider = {
        "baseUrl": server.url if server.protocol == "messages" else f"{server.url}/v1",
        "api": PI_PROTOCOLS[server.protocol],
        "apiKey": KEY_VARIABLE if server.needs_key else "none",
        "models": [model],
    }
    # pi's own figures, 16384 and 20000, would leave a smaller context nothing to compact.
    compaction = {"compaction": {"reserveTokens": server.output, "keepRecentTokens": server.output}}
    return Setup(
        _json({"providers": {"forerun": provider}}),
        "Merge this into ~/.pi/agent/models.json",
        shlex.join(["pi", "--model", f"forerun/{server.model}"]),
        ("~/.pi/agent/settings.json", json.dumps(compaction)) if server.context < 65536 else None,
    )


def opencode(server: Endpoint) -> Setup:
    key = {"apiKey": f"{{env:{KEY_VARIABLE}}}"} if server.needs_key else {}
    model: dict[str, Any] = {"limit": {"context": server.context, "output": server.output}}
    model |= {"modalities": {"input": ["text", "image"], "output": ["text"]}} if server.reads_images else {}
    model |= {"reasoning": True, "variants": {"none": {"reasoningEffort": "none"}}} if server.thinks else {}
    provider = {
        "name": "Forerun",
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{server.url}/v1", **key},
        "models": {server.model: model},
    }
    return Setup(
        _json({"model": f"forerun/{server.model}", "provider": {"forerun": provider}}),
        "Merge this into opencode.json, in your project or in ~/.config/opencode",
        "opencode",
    )


def codex(server: Endpoint) -> Setup:
    top = {
        "model": server.model,
        "model_provider": "forerun",
        "model_context_window": server.context,
        "model_auto_compact_token_limit": server.context - server.output,
        "web_search": "disabled",
    }
    provider = {"name": "Forerun", "base_url": f"{server.url}/v1", "wire_api": "responses"}
    provider |= {"env_key": KEY_VARIABLE} if server.needs_key else {}
    return Setup(
        f"{_pairs(top, ' = ')}\n\n[model_providers.forerun]\n{_pairs(provider, ' = ')}",
        "Merge this into ~/.codex/config.toml, with its first lines above any [table]",
        "codex",
    )


def claude_code(server: Endpoint) -> Setup:
    variables = {
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_MODEL": server.model,
        **{f"ANTHROPIC_DEFAULT_{tier}_MODEL": server.model for tier in ("OPUS", "SONNET", "HAIKU")},
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": server.context,
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": server.output,
        # A CPU can take longer over a prompt than its own limits allow.
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": _HOUR_MS,
        "API_TIMEOUT_MS": _HOUR_MS,
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": 1,
    }
    lines = [f"export {name}={shlex.quote(str(value))}" for name, value in variables.items()]
    token = f'"${KEY_VARIABLE}"' if server.needs_key else "none"
    return Setup("\n".join([*lines, f"export ANTHROPIC_AUTH_TOKEN={token}"]), "Run this in your shell", "claude")


def aider(server: Endpoint) -> Setup:
    model = f"openai/{server.model}"
    options: dict[str, Any] = {"model": model, "openai-api-base": f"{server.url}/v1"}
    # Otherwise it drops `--reasoning-effort` for a model that is not on its own list.
    options |= {"check-model-accepts-settings": False} if server.thinks else {}
    options |= {} if server.needs_key else {"openai-api-key": "none"}
    limits = {"max_input_tokens": server.context - server.output, "max_output_tokens": server.output}
    return Setup(
        _pairs(options, ": "),
        "Merge this into .aider.conf.yml, in your project or your home folder",
        f'OPENAI_API_KEY="${KEY_VARIABLE}" aider' if server.needs_key else "aider",
        (".aider.model.metadata.json", json.dumps({model: {**limits, "litellm_provider": "openai", "mode": "chat"}})),
    )


HARNESSES: dict[str, Callable[[Endpoint], Setup]] = {
    "pi": pi,
    "opencode": opencode,
    "codex": codex,
    "claude-code": claude_code,
    "aider": aider,
}


def _json(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)


def _pairs(values: dict[str, Any], separator: str) -> str:
    """A JSON string or number is also one of TOML and of YAML."""
    return "\n".join(f"{name}{separator}{_json(value)}" for name, value in values.items())
