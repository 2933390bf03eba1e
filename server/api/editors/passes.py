"""What the routes that embed and those that rank have in common."""

from collections.abc import Callable
from typing import Literal

from fastapi import Request
from pydantic import Field

from server.api.exchange import get_served, owner, while_connected
from server.api.inputs.fields import Body
from server.errors import NotServedError
from server.service.embedding_queue import EmbeddingQueue
from server.service.served import Served
from speculative.internal import Passage, Vector


class Truncating(Body):
    truncate: bool | Literal["NONE", "END"] | None = Field(None, description="Cut the end off a text that is too long.")
    truncate_prompt_tokens: int | None = Field(None, ge=-1, description="Cut it to so many tokens; -1 is the most.")

    def most_tokens(self, longest: int) -> int | None:
        """None if nothing is to be cut."""
        if (asked := self.truncate_prompt_tokens) and asked > 0:
            return min(asked, longest)
        return longest if asked or self.truncate in (True, "END") else None


def get_queue(served: Served, *, ranks: bool) -> EmbeddingQueue:
    queue = served.embedding
    if queue is not None and (queue.embedder.pooling == "rank") == ranks:
        return queue
    if ranks:
        raise NotServedError("This model cannot rerank. Serve a reranker, such as cross-encoder/ms-marco-MiniLM-L6-v2.")
    if queue is None:
        raise NotServedError("This model writes text. To get embeddings from it too, start it with --embeddings.")
    raise NotServedError("This model is a reranker, and gives no embeddings. Use /v1/rerank.")


async def evaluate(
    http: Request, queue: EmbeddingQueue, prepare: Callable[[], list[Passage]]
) -> tuple[list[Passage], list[Vector]]:
    """`prepare` tokenises, on a thread. One bad text refuses the request before any has had a pass."""

    def checked() -> list[Passage]:
        passages = prepare()
        queue.embedder.check(passages)
        return passages

    queue.check_room(owner(http))
    passages = await get_served(http).threads.run(checked)
    return passages, await while_connected(http, queue.submit(passages, owner(http)))


def usage(passages: list[Passage]) -> dict[str, int]:
    return dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(len, passages)))
