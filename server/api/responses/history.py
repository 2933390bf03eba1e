"""One caller's view of the store: earlier responses, and the items in them."""

import logging

from server.api.blocks import Json
from server.api.responses.schema import Item, ResponsesBody
from server.api.responses.store import ResponseStore
from server.errors import RequestError

logger = logging.getLogger(__name__)

_WHY_MISSING = (
    "It was made with store: false or under another key, or it has been dropped: "
    "responses are kept in memory, within --responses-store."
)


class History:
    def __init__(self, store: ResponseStore, owner: str) -> None:
        self._store = store
        self._owner = owner

    def items(self, body: ResponsesBody) -> list[Item]:
        """The previous response's input and output, then the body's input with each reference filled in."""
        given = [Item(role="user", content=body.input)] if isinstance(body.input, str) else body.input or []
        references = [item.id for item in given if item.kind == "item_reference"]
        if len(set(references)) < len(references):
            # Each is a few bytes that stand for a whole reply, so repeats would escape the limit on the body.
            raise RequestError("input refers to one item twice.", param="input")
        items = [self._item(item.id or "") if item.kind == "item_reference" else item for item in given]
        if body.previous_response_id is None:
            return items
        record = self._store.get(self._owner, f"response {body.previous_response_id}")
        if record is None:
            message = f"Previous response with id '{body.previous_response_id}' not found. {_WHY_MISSING}"
            raise RequestError(message, param="previous_response_id", code="previous_response_not_found")
        return [*map(Item.model_validate, record["input"] + record["response"]["output"]), *items]

    def keep(self, items: list[Item], response: Json) -> None:
        """Each record holds its whole history, so dropping an earlier response breaks no later one."""
        for item in response["output"]:
            self._store.put(self._owner, f"item {item['id']}", item)
        record = {"input": [item.model_dump(exclude_unset=True) for item in items], "response": response}
        if not self._store.put(self._owner, f"response {response['id']}", record):
            logger.debug("A response was not stored: it is larger than --responses-store")

    def response(self, response_id: str) -> Json:
        record = self._store.get(self._owner, f"response {response_id}")
        if record is None:
            raise RequestError(f"The response was not found. {_WHY_MISSING}", status=404, code="response_not_found")
        return dict(record["response"])

    def delete(self, response_id: str) -> None:
        for item in self.response(response_id)["output"]:
            self._store.discard(self._owner, f"item {item['id']}")
        self._store.discard(self._owner, f"response {response_id}")

    def _item(self, item_id: str) -> Item:
        item = self._store.get(self._owner, f"item {item_id}")
        if item is None:
            message = f"Item with id '{item_id[:256]}' not found. {_WHY_MISSING}"
            raise RequestError(message, param="input", code="item_not_found")
        return Item.model_validate(item)
