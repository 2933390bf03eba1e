"""What `forerun serve` would do, with nothing loaded or downloaded."""

import os
from dataclasses import asdict
from typing import Any

from server.args.arguments import Invocation
from server.args.key_syntax import read_keys
from server.args.reference import sections, show
from server.chat.format import ChatFormat
from server.http.tls import tls_context
from server.models import resolve_models
from server.models.errors import HubError
from server.router.catalog import read_catalog, serves_several
from server.settings.server import ServerSettings
from speculative import Embedder, SamplingParams, Vocabulary
from speculative.internal import (
    MIB,
    plan_embedder,
    plan_lines,
    plan_load,
    plan_warnings,
    read_header,
    recommended_sampling,
    survey,
)


def list_devices(settings: ServerSettings) -> None:
    machine = survey(settings.rpc)
    for device in machine.devices:
        print(f"{device.name}: {device.description}, {device.free // MIB} of {device.total // MIB} MiB free")
    print(f"CPU: {machine.cores} cores, {machine.free // MIB} MiB free")


def dry_run(invocation: Invocation[ServerSettings]) -> None:
    """It refuses what start-up would."""
    settings = invocation.settings
    if settings.api_key_file:
        read_keys(settings.api_key_file)
    tls_context(settings)
    (_show_models if serves_several(invocation) else _show_model)(invocation)


def _show_models(invocation: Invocation[ServerSettings]) -> None:
    """Each with the settings in which it differs from the whole server."""
    for entry in read_catalog(invocation):
        print(entry.name + (f" is left out: {entry.fault}" if entry.fault else ""))
        for option in ServerSettings.options():
            if (value := getattr(entry.settings, option.name)) != getattr(invocation.settings, option.name):
                print(f"  {option.flags[0]:<30} {'(hidden)' if option.secret else show(value)}")
    for note in invocation.notes:
        print(note)


def _show_model(invocation: Invocation[ServerSettings]) -> None:
    try:
        settings = resolve_models(invocation.settings.model_copy(update={"offline": True}))
    except HubError:
        recommended, plan = {}, ["No plan yet: it needs the model's file, which `forerun pull` gets."]
    else:
        recommended, plan = _recommended(settings), _plan(settings)
    print(*plan, *invocation.notes, "", sep="\n")
    _print_settings(invocation, recommended)


def _plan(settings: ServerSettings) -> list[str]:
    if Embedder.is_only_use(settings):
        embedder = plan_embedder(settings)
        plan, lines = embedder.plan, embedder.lines
    else:
        plan = plan_load(settings)
        lines = plan_lines(plan)
        if settings.model:
            # This refuses a chat template that cannot render a conversation.
            ChatFormat(Vocabulary.load(settings.model), settings)
    lines += (f"Warning: {line}" for line in plan_warnings(plan))
    return [f"Plan for {settings.model}", *(f"  {line}" for line in lines)]


def _recommended(settings: ServerSettings) -> dict[str, Any]:
    metadata = read_header(settings.model).metadata if settings.model else {}
    params = recommended_sampling(
        {key: f"{value:g}" if isinstance(value, int | float) else str(value) for key, value in metadata.items()}
    )
    return {name: value for name, value in asdict(params).items() if value != getattr(SamplingParams(), name)}


def _print_settings(invocation: Invocation[ServerSettings], recommended: dict[str, Any]) -> None:
    def row(name: str, value: str, source: str) -> None:
        print(f"  {name:<30} {value:<24} {source}".rstrip())

    for title, options in sections(ServerSettings).items():
        print(title.partition(". ")[0])
        for option in options:
            value, source = getattr(invocation.settings, option.name), invocation.sources.get(option.name)
            if not source and option.name in recommended:
                value, source = recommended[option.name], "the model's file"
            text = show(value)
            row(option.flags[0], "(hidden)" if option.secret and text else text or "(unset)", source or "default")
    if variables := sorted(name for name in os.environ if name.startswith("GGML_")):
        print("Read by llama.cpp")
        for name in variables:
            row(name, os.environ[name], "")
