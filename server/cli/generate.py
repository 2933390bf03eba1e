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
from server.cli.prompting import LocalSettings, chat_tokens, load_engine, read_prompt
from server.errors import UsageError
from speculative import Engine, Piece, generate
from speculative.internal import SAMPLED

# A terminal would obey these, and a model can be made to write them.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_SURROGATES = re.compile("[\ud800-\udfff]")
_MODEL_NAME = re.compile(r"[\w.-]+/[\w.-]+:\w+|\S+\.gguf")
_DRAFTED = "\x1b[32m{}\x1b[0m"


@dataclass
class _Tally:
    tokens: int = 0
    # The tokens of the pass that ended the prompt, which `prompt_seconds` pays for.
    first_tokens: int = 0
    prompt_seconds: float = 0.0
    generation_seconds: float = 0.0


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("prompt", nargs="?", help="with no prompt and no file, stdin is read")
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
        if arguments.raw:
            tokens = engine.vocabulary.tokenize(prompt, add_special=True, parse_special=True)
        else:
            tokens = chat_tokens(ChatFormat(engine.vocabulary, settings), prompt, arguments.system_prompt)
        pieces = generate(engine, tokens, max_tokens=None if arguments.predict < 0 else arguments.predict)
        tally = _stream(engine, pieces, colour=arguments.show_drafts)
        print(_closing_line(engine, len(tokens), tally), file=sys.stderr)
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
    if not prompt.strip():
        raise UsageError("the prompt is empty: give it as an argument, with -f FILE, or on stdin")
    if _SURROGATES.search(prompt + (arguments.system_prompt or "")):
        raise UsageError("the prompt is not UTF-8 text")
    return prompt


def _stream(engine: Engine, pieces: Iterable[Piece], *, colour: bool) -> _Tally:
    tally = _Tally()
    terminal = sys.stdout.isatty()
    first_pass, last_text = None, "\n"
    start = time.perf_counter()
    try:
        for piece in pieces:
            elapsed = time.perf_counter() - start
            if first_pass is None:
                first_pass, tally.prompt_seconds = engine.totals.passes, elapsed
            tally.tokens += 1
            tally.first_tokens += engine.totals.passes == first_pass
            tally.generation_seconds = elapsed - tally.prompt_seconds
            text = _CONTROLS.sub("", piece.text) if terminal else piece.text
            last_text = text or last_text
            _write(_DRAFTED.format(text) if colour and text and piece.source != SAMPLED else text)
    finally:
        if not last_text.endswith("\n"):
            _write("\n")
    return tally


def _write(text: str) -> None:
    # Bytes, because a locale's encoding may lack characters that the model writes.
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()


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
