"""Where the running server is, and a client for the commands that talk to it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import httpx

from server.cli.harnesses import KEY_VARIABLE
from server.errors import CommandError, UsageError
from server.models.pulled import same_model
from server.settings.http import HttpSettings
from speculative.internal import Settings, setting

_WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}
# Where `--config ollama` listens.
_OLLAMAS_PLACE = "http://127.0.0.1:11434"


class ConnectSettings(Settings):
    """Where the server is. These are the server's own flags and variables, so one environment serves both."""

    host: str = setting(HttpSettings.model_fields["host"].default, "The server's host.")
    port: int = setting(HttpSettings.model_fields["port"].default, "The server's port.", ge=0, le=65535)
    api_prefix: str = setting("", "The path below which the server's routes lie.")
    api_key: tuple[str, ...] = setting((), "A key to ask with. It is never printed.", env="LLAMA_API_KEY", secret=True)


def base_url(text: str) -> str:
    """An address as people paste it: with or without a scheme, a `/v1` or a last slash."""
    text = text.strip().strip("\"'")
    try:
        url = httpx.URL(text if "://" in text else f"http://{text}")
    except httpx.InvalidURL as error:
        raise UsageError(f"{text} is not an address: {error}") from None
    if url.scheme not in ("http", "https") or not url.host:
        raise UsageError(f"{text} is not an http or https address")
    path = url.path.rstrip("/").removesuffix("/v1")
    return str(url.copy_with(host=_WILDCARDS.get(url.host, url.host), path=path, query=None, fragment=None))


def own_url(settings: ConnectSettings) -> str:
    hosts = (host.strip().strip("[]") for host in settings.host.split(","))
    host = next((host for host in hosts if not host.endswith(".sock")), None)
    if host is None:
        raise UsageError("this command needs a TCP address, and --host names only a socket")
    root = base_url(f"[{host}]:{settings.port}" if ":" in host else f"{host}:{settings.port}")
    return f"{root}/{settings.api_prefix.strip(' /')}".rstrip("/")


def _key_of(settings: ConnectSettings) -> str:
    return next(iter(settings.api_key), os.environ.get(KEY_VARIABLE, "").strip())


def running_at(settings: ConnectSettings, url: str | None) -> str | None:
    """The address that was given, or else the usual one at which a server answers. Ollama itself has no /health."""
    if url:
        return base_url(url)
    for place in (own_url(settings), *[_OLLAMAS_PLACE] * (not {"host", "port"} & settings.model_fields_set)):
        with suppress(httpx.TransportError):
            if httpx.get(f"{place}/health", trust_env=False).status_code in (200, 503):
                return place
    return None


@contextmanager
def client_for(url: str, settings: ConnectSettings) -> Iterator[httpx.Client]:
    headers = {b"authorization": b"Bearer " + key.encode()} if (key := _key_of(settings)) else {}
    timeout = httpx.Timeout(None, connect=10)
    try:
        with httpx.Client(base_url=url, headers=headers, timeout=timeout, trust_env=url.startswith("https")) as client:
            yield client
    except httpx.HTTPError as error:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            advice = "if it is self-signed, point SSL_CERT_FILE at a copy of it"
            raise CommandError(f"the certificate of {url} is not trusted ({error}): {advice}") from None
        raise CommandError(f"no server answers at {url} ({error}): start `forerun serve`, or give --url") from None


def checked(reply: httpx.Response) -> httpx.Response:
    """Raises CommandError with the server's own words."""
    if reply.is_success:
        return reply
    if reply.status_code == 401:
        raise CommandError(f"the server refused the key, or there is none: give --api-key, or set {KEY_VARIABLE}")
    reply.read()
    try:
        error = reply.json()["error"]
        raise CommandError(error if isinstance(error, str) else error["message"])
    except (ValueError, LookupError, TypeError):
        raise CommandError(f"{reply.url} answered {reply.status_code}: is that a Forerun server?") from None


def serves(client: httpx.Client, name: str) -> bool:
    """A server of one model answers to any name, so its own must be the one that is meant."""
    reply = client.get(f"/v1/models/{quote(name, safe='')}")
    if reply.status_code == 404 and "model_not_found" in reply.text:
        return False
    card = checked(reply).json()
    own = [alias.lower() for alias in card["aliases"]]
    return "status" in card or Path(name).name.lower() in own or name.lower() in own or same_model(name, card["id"])
