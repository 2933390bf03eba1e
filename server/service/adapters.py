"""The scales of the loaded adapters, for requests that name none."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from server.errors import RequestError
from server.request import GenerationRequest
from speculative import Adapter, adapter_set


class AdapterScales:
    """An adapter's id is its place among those loaded. Each API key has scales of its own."""

    def __init__(self, adapters: Sequence[Adapter]) -> None:
        self._loaded = tuple(adapters)
        self._chosen: dict[str, tuple[Adapter, ...]] = {}

    def of(self, owner: str) -> tuple[Adapter, ...]:
        """`owner` is a digest, as in a scope."""
        return self._chosen.get(owner, self._loaded)

    def set_default(self, owner: str, scales: Mapping[int, float]) -> None:
        self._chosen[owner] = self._scaled(scales)

    def scoped(self, request: GenerationRequest) -> GenerationRequest:
        """With its adapters in its scope. It then keeps them to its end, and shares state with no other set."""
        adapters = adapter_set(self.of(request.scope.owner) if request.lora is None else self._scaled(request.lora))
        return replace(request, scope=replace(request.scope, adapters=adapters)) if adapters else request

    def _scaled(self, scales: Mapping[int, float]) -> tuple[Adapter, ...]:
        """Those that are left out get 0."""
        if unknown := scales.keys() - range(len(self._loaded)):
            known = f"ids run from 0 to {len(self._loaded) - 1}" if self._loaded else "none is loaded (see --lora)"
            raise RequestError(f"There is no adapter {min(unknown)}: {known}.", param="lora")
        return tuple(replace(adapter, scale=scales.get(at, 0.0)) for at, adapter in enumerate(self._loaded))
