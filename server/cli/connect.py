"""`forerun connect`: print a coding agent's configuration for the running server. It writes no file."""

import argparse
import sys
from dataclasses import replace
from urllib.parse import quote

from server.args.arguments import parse
from server.cli.address import ConnectSettings, base_url, checked, client_for, own_url
from server.cli.harnesses import HARNESSES, KEY_VARIABLE, PI_PROTOCOLS, Endpoint
from server.errors import CommandError, UsageError

# Each harness's own instructions and tools, in tokens, as measured with SmolLM2's vocabulary and rounded.
_FIXED_PROMPTS = {"pi": 1500, "opencode": 7500, "codex": 9500, "claude-code": 12500, "aider": 700}


def _extend(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("harness", choices=list(HARNESSES), type=str.lower)
    parser.add_argument("--url", help="the server's address, in place of --host and --port")
    parser.add_argument("--model", metavar="NAME", help="which model, if the server has several; it is loaded")
    parser.add_argument("--protocol", choices=list(PI_PROTOCOLS), help="for pi, which speaks all three (default: chat)")


def main(argv: list[str]) -> int:
    description = "Print a coding agent's configuration for the running server. Instructions go to stderr."
    settings, arguments = parse(ConnectSettings, argv, prog="forerun connect", description=description, extend=_extend)
    if arguments.protocol and arguments.harness != "pi":
        raise UsageError(f"--protocol is for pi: {arguments.harness} speaks only one")
    url = base_url(arguments.url) if arguments.url else own_url(settings)
    server = _ask(url, settings, arguments.model)
    setup = HARNESSES[arguments.harness](replace(server, protocol=arguments.protocol or "chat"))

    _tell(f"{setup.placing}:\n")
    print(setup.text, flush=True)
    if setup.companion:
        _tell("\nAlso merge this into {}:\n{}".format(*setup.companion))
    if server.needs_key:
        _tell(f"\nThe server needs a key: set {KEY_VARIABLE} to yours.")
    if server.context - server.output < 2 * (fixed := _FIXED_PROMPTS[arguments.harness]):
        _tell(
            f"\nWarning: {arguments.harness}'s own prompt takes about {fixed} of the {server.context} tokens of "
            "context. Start the server with a larger --ctx-size, or a model that has one."
        )
    _tell(f"\nThen run: {setup.command}")
    return 0


def _ask(url: str, settings: ConnectSettings, name: str | None) -> Endpoint:
    with client_for(url, settings) as client:
        keyless = client.build_request("GET", "/v1/models", timeout=30)
        keyless.headers.pop("authorization", None)
        listed = client.send(keyless)
        if needs_key := listed.status_code == 401:
            listed = client.get("/v1/models", timeout=30)
        if listed.status_code == 503:
            raise CommandError(f"the server at {url} is not ready: try again once it has loaded its model")
        try:
            models = checked(listed).json()["data"]
            if not name and "status" in models[0]:
                names = ", ".join(each["id"] for each in models)
                raise CommandError(f"the server has several models: give --model, with one of {names}")
            # This has a router load the model, and only a load tells it the context.
            props = checked(client.get("/props", params={"model": name} if name else {})).json()
            model = checked(client.get(f"/v1/models/{quote(name)}")).json() if name else models[0]
            if props.get("total_slots") == 0:
                raise CommandError(f"{model['id']} only embeds or ranks, and cannot write text for an agent")
            abilities = props["modalities"]["vision"], props.get("chat_thinks", False)
            return Endpoint(url, str(model["id"]), int(model["context_length"]), needs_key, *abilities)
        except (ValueError, LookupError, TypeError):
            raise CommandError(f"{url} is not a Forerun server: /v1/models names no model and context") from None


def _tell(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
