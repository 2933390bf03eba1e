"""`forerun run`: chat in the terminal, through the running server or through one that is started meanwhile."""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import httpx
from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory

from server.args.arguments import parse
from server.cli import pull
from server.cli.address import ConnectSettings, checked, client_for, running_at, serves
from server.cli.terminal import read_prompt, show, with_piped_text
from server.errors import CommandError, UsageError
from server.launch import StartError, is_file, serving

_DIM = "\x1b[2m"


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a name that the server has, OWNER/REPO[:QUANT] to pull, or a GGUF file")
    parser.add_argument("prompt", nargs="*", help="answer this and end; text that is piped in comes before it")
    parser.add_argument("--url", help="the server's address, in place of --host and --port")
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument("--think", action=argparse.BooleanOptionalAction, help="whether a model that can think does so")
    parser.add_argument("--verbose", action="store_true", help="print the speeds after each reply")
    parser.add_argument("--no-history", action="store_true", help="keep what you type out of the history file")


def main(argv: list[str]) -> int:
    description = "Chat with a model. Thoughts and speeds go to stderr."
    settings, arguments = parse(
        ConnectSettings, argv, prog="forerun run", description=description, extend=_add_arguments
    )
    prompt = " ".join(arguments.prompt)
    interactive = not prompt and sys.stdin.isatty()
    if not interactive and not (prompt := with_piped_text(prompt) if prompt else read_prompt(Path("-"))).strip():
        raise UsageError("the prompt is empty: give it as an argument, or on stdin")
    with _server_of(arguments.model, settings, arguments.url) as client:
        chat = _Chat(client, arguments)
        _converse(chat, _history(arguments.no_history)) if interactive else chat.ask(prompt)
    return 0


@contextmanager
def _server_of(model: str, settings: ConnectSettings, given_url: str | None) -> Iterator[httpx.Client]:
    with ExitStack() as stack:
        url = running_at(settings, given_url)
        client = stack.enter_context(client_for(url, settings)) if url else None
        if not (client and (serves(client, model) or _pulled_for(client, model))):
            if given_url:
                raise CommandError(f"the server at {url} has no model {model}")
            try:
                server = stack.enter_context(serving(model) if is_file(model) else serving(None, "--models-max", 1))
            except StartError as error:
                raise CommandError(str(error)) from None
            client = stack.enter_context(client_for(server.url, settings))
            if not (is_file(model) or serves(client, model) or _pulled_for(client, model)):
                raise CommandError(f"there is no model {model} here: give OWNER/REPO to pull one, or a GGUF file")
        yield client


def _pulled_for(client: httpx.Client, model: str) -> bool:
    """A router on this machine sees a pull at once."""
    local = client.base_url.host in ("127.0.0.1", "localhost", "::1")
    if is_file(model) or "/" not in model or not local or checked(client.get("/props")).json().get("role") != "router":
        return False
    with redirect_stdout(sys.stderr):
        pull.main([model])
    return serves(client, model)


class _Chat:
    def __init__(self, client: httpx.Client, arguments: argparse.Namespace) -> None:
        self._client = client
        self._arguments = arguments
        self.clear()

    def clear(self) -> None:
        self._messages = [{"role": "system", "content": system} for system in [self._arguments.system] if system]

    def load(self) -> None:
        checked(self._client.post("/api/chat", json={"model": self._arguments.model}))

    def ask(self, prompt: str) -> None:
        """What was said stays in the conversation, also if the reply is interrupted."""
        question, reply = {"role": "user", "content": prompt}, {"role": "assistant", "content": "", "thinking": ""}
        body = {"model": self._arguments.model, "messages": [*self._messages, question], "think": self._arguments.think}
        last: dict[str, Any] = {}
        try:
            with self._client.stream("POST", "/api/chat", content=json.dumps(body)) as stream:
                for last in map(json.loads, checked(stream).iter_lines()):
                    if "error" in last:
                        raise CommandError(last["error"])
                    _show_piece(reply, last["message"].get("thinking", ""), last["message"]["content"])
        finally:
            if reply["content"] or reply["thinking"]:
                show("\n", sys.stdout if reply["content"] else sys.stderr)
            self._messages += [question, reply] if reply["content"] else []
        if self._arguments.verbose:
            speed = 1e9 * last["eval_count"] / max(1, last["eval_duration"])
            reading = f"{last['prompt_eval_count']} tokens in {last['prompt_eval_duration'] / 1e9:.2f} s"
            print(f"prompt: {reading}; reply: {last['eval_count']} tokens at {speed:.1f} tokens/s", file=sys.stderr)


def _show_piece(reply: dict[str, str], thought: str, text: str) -> None:
    if thought:
        show("Thinking: " * (not reply["thinking"]) + thought, sys.stderr, _DIM * sys.stderr.isatty())
    if text:
        show("\n\n" * bool(reply["thinking"] and not reply["content"]), sys.stderr)
        show(text, sys.stdout)
    reply["thinking"] += thought
    reply["content"] += text


def _converse(chat: _Chat, history: History) -> None:
    chat.load()
    print("Ctrl-C ends a reply, /clear starts a new chat, and Ctrl-D or /bye leaves.", file=sys.stderr)
    session: PromptSession[str] = PromptSession(">>> ", history=history)
    while True:
        try:
            line = session.prompt()
            if line.strip() == "/bye":
                return
            if line.strip() == "/clear":
                chat.clear()
            elif line.strip():
                chat.ask(line)
                print()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
        except CommandError as error:
            print(f"forerun: {error}", file=sys.stderr)


def _history(private: bool) -> History:
    path = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser() / "forerun" / "history"
    with suppress(OSError):
        if not private:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(mode=0o600)
            return FileHistory(path)
    return InMemoryHistory()
