"""`forerun generate`: stream one prompt's answer through the server's own loop, with no server."""

import argparse
import re
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from server.args.arguments import parse
from server.args.values import user_path
from server.chat.format import ChatFormat
from server.chat.reply.decoder import ReplyDecoder
from server.cli.prompting import LocalSettings, as_command_errors, load_engine, question
from server.cli.terminal import read_prompt, show, with_piped_text
from server.errors import UsageError
from server.events import Reasoning, Text, Usage
from server.request import GenerationRequest
from speculative import Engine, Outcome
from speculative.internal import SAMPLED, run_steps

_SURROGATES = re.compile("[\ud800-\udfff]")
_MODEL_NAME = re.compile(r"[\w.-]+/[\w.-]+:\w+|\S+\.gguf")
_DRAFTED = "\x1b[32m"


@dataclass
class _Tally:
    tokens: int = 0
    # The tokens of the pass that ended the prompt, which `prompt_seconds` pays for.
    first_tokens: int = 0
    prompt_seconds: float = 0.0
    generation_seconds: float = 0.0


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("prompt", nargs="?", help="text that is piped in comes before it, or stands alone")
    source.add_argument("-p", "--prompt", dest="flagged_prompt", metavar="TEXT", help="the prompt, as a flag")
    source.add_argument("-f", "--file", type=user_path, help="read the prompt from a file")
    template = parser.add_mutually_exclusive_group()
    template.add_argument("-sys", "--system-prompt", metavar="TEXT", help="a system message")
    template.add_argument("--raw", action="store_true", help="continue the text, with no chat template")
    parser.add_argument("-n", "--predict", "--max-tokens", type=int, default=-1, metavar="N", help="-1 is no limit")
    parser.add_argument("--show-drafts", action="store_true", help="colour the tokens that a draft foresaw")


def main(argv: list[str]) -> int:
    description = "Stream the answer to one prompt. Speed and draft counts go to stderr."
    settings, arguments = parse(
        LocalSettings, argv, prog="forerun generate", description=description, extend=_add_arguments
    )
    if arguments.predict == 0 or arguments.predict < -1:
        raise UsageError(f"-n must be at least 1, or -1 for no limit, not {arguments.predict}")
    prompt = _prompt(arguments)
    with load_engine(settings) as engine:
        if settings.reasoning_format == "auto":
            settings = settings.model_copy(update={"reasoning_format": "none"})
        request = GenerationRequest("", prompt if arguments.raw else question(prompt, arguments.system_prompt))
        with as_command_errors():
            prepared = ChatFormat(engine.vocabulary, settings).prepare(request)
        decoder = prepared.decoder(engine.sampling, None if arguments.predict < 0 else arguments.predict)
        tally = _stream(run_steps(engine, prepared.tokens, decoder), decoder, colour=arguments.show_drafts)
        print(_closing_line(engine, len(prepared.tokens), tally), file=sys.stderr)
    return 0


def _prompt(arguments: argparse.Namespace) -> str:
    prompt: str | None = arguments.flagged_prompt if arguments.prompt is None else arguments.prompt
    if arguments.prompt and _MODEL_NAME.fullmatch(arguments.prompt):
        flag = "-m" if arguments.prompt.endswith(".gguf") else "-hf"
        raise UsageError(f"is {arguments.prompt} a model? Then put {flag} before it. If it is the prompt, put -p")
    if prompt is None or prompt == "-":
        if arguments.file is None and sys.stdin.isatty():
            print("Type the prompt, then Ctrl-D on a line of its own.", file=sys.stderr)
        prompt = read_prompt(arguments.file or Path("-"))
    else:
        prompt = with_piped_text(prompt)
    if not prompt.strip():
        raise UsageError("the prompt is empty: give it as an argument, with -f FILE, or on stdin")
    if _SURROGATES.search(prompt + (arguments.system_prompt or "")):
        raise UsageError("the prompt is not UTF-8 text")
    return prompt


def _stream(outcomes: Iterable[Outcome], decoder: ReplyDecoder, *, colour: bool) -> _Tally:
    tally, start, last_text = _Tally(), time.perf_counter(), "\n"
    try:
        for outcome in (each for each in outcomes if each.tokens):
            elapsed = time.perf_counter() - start
            if not tally.tokens:
                tally.first_tokens, tally.prompt_seconds = len(outcome.tokens), elapsed
            tally.tokens += len(outcome.tokens)
            tally.generation_seconds = elapsed - tally.prompt_seconds
            events = [
                *decoder.drain(outcome.sources),
                *(decoder.finish(outcome.finish, Usage()) if outcome.finish else ()),
            ]
            for event in events:
                if isinstance(event, Reasoning):
                    show(event.text, sys.stderr)
                elif isinstance(event, Text) and event.text:
                    last_text = event.text
                    show(event.text, sys.stdout, _DRAFTED if colour and event.source != SAMPLED else "")
    finally:
        if not last_text.endswith("\n"):
            show("\n", sys.stdout)
    return tally


def _closing_line(engine: Engine, prompt_tokens: int, tally: _Tally) -> str:
    def speed(tokens: int, seconds: float) -> str:
        return f" at {tokens / seconds:.1f} tokens/s" if tokens and seconds else ""

    counts = engine.totals.tokens
    drafts = ", ".join(f"{name} {counts.accepted[name]}/{sent}" for name, sent in counts.drafted.items() if sent)
    return (
        f"prompt: {prompt_tokens} tokens{speed(prompt_tokens, tally.prompt_seconds)}; "
        f"reply: {tally.tokens} tokens{speed(tally.tokens - tally.first_tokens, tally.generation_seconds)}; "
        f"{f'draft tokens kept: {drafts}' if drafts else 'no drafts'}"
    )
