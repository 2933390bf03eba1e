"""Embeddings, in OpenAI's shape and in llama-server's."""

from base64 import b64encode
from typing import Any, Literal

import numpy as np
from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, Field, StrictInt

from server.api.editors import shapes
from server.api.editors.passes import Truncating, evaluate, get_queue, usage
from server.api.exchange import get_served, json_reply, read_body
from server.api.inputs.fields import Body, Items
from server.api.openai.prompts import Mixed, PromptObject, separate
from server.api.openapi import describe
from server.errors import RequestError
from server.service.limits import check_limit
from server.service.raw_text import Pieces
from speculative.internal import Passage, Vector

router = APIRouter()

# What llama-server's norm 0 scales the largest value to.
_INT16_RANGE = 32760
_IDS_REFUSED = (
    "input holds token ids, and OpenAI's ids mean other words to this model. Send text: in LangChain, set "
    "check_embedding_ctx_length=False. For the model's own ids, use /embeddings."
)


class TextPart(Body):
    type: Literal["text"]
    text: str


class ContentObject(Body):
    content: Items[TextPart]


Entry = str | PromptObject | ContentObject


class EmbeddingBody(Truncating):
    input: Entry | Items[StrictInt | Entry | Mixed] = Field(
        validation_alias=AliasChoices("input", "content"), description="A list that holds a token id is one text."
    )
    model: str | None = Field(None, description="Any name is accepted.")
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = Field(None, ge=1, description="Keep only the first so many values, and then normalise.")
    embd_normalize: int | None = Field(None, ge=-1, le=64, description="As --embd-normalize.")

    def texts(self) -> list[Pieces]:
        if self.input == []:
            raise RequestError("input is an empty list.", param="input")
        given = [_plain(item) for item in (self.input if isinstance(self.input, list) else [self.input])]
        return [text if isinstance(text, list) else [text] for text in separate(given, "input")]


def _plain(item: int | Entry | list[int | str]) -> int | str | list[int | str]:
    if isinstance(item, ContentObject):
        return "".join(part.text for part in item.content)
    return item.prompt_string if isinstance(item, PromptObject) else item


@router.post("/v1/embeddings", openapi_extra=describe(EmbeddingBody, shapes.EmbeddingList))
async def embeddings(http: Request) -> Response:
    """A vector for each text."""
    served = get_served(http)
    body = await read_body(http, EmbeddingBody)
    passages, vectors = await embed(http, body)

    def spelled(vector: Vector) -> Any:
        return (
            b64encode(vector.astype("<f4").tobytes()).decode() if body.encoding_format == "base64" else vector.tolist()
        )

    def reply() -> Any:
        data = [{"object": "embedding", "index": at, "embedding": spelled(each)} for at, each in enumerate(vectors)]
        return {"object": "list", "model": served.model_name, "data": data, "usage": usage(passages)}

    return await json_reply(reply)


@router.post("/embedding", include_in_schema=False)
@router.post("/embeddings", openapi_extra=describe(EmbeddingBody, shapes.NativeEmbeddings))
async def native_embeddings(http: Request) -> Response:
    """A list of vectors for each text: one, or with `--pooling none` one for each token, not normalised."""
    _, vectors = await embed(http, await read_body(http, EmbeddingBody), native=True)
    return await json_reply(
        lambda: [{"index": at, "embedding": np.atleast_2d(each).tolist()} for at, each in enumerate(vectors)],
    )


async def embed(http: Request, body: EmbeddingBody, *, native: bool = False) -> tuple[list[Passage], list[Vector]]:
    """Only llama-server's `native` route takes token ids, and can give a vector for each token."""
    served = get_served(http)
    queue, settings = get_queue(served, ranks=False), served.settings
    embedder = queue.embedder
    if embedder.pooling == "none" and not native:
        raise RequestError(
            "This model gives a vector for each token. Use /embeddings, or start it with --pooling mean or last."
        )
    if (body.dimensions or 0) > embedder.width:
        raise RequestError(f"dimensions: this model's vectors have only {embedder.width}.", param="dimensions")
    texts = body.texts()
    if not native and any(all(isinstance(part, int) for part in text) for text in texts if text):
        raise RequestError(_IDS_REFUSED, param="input")
    check_limit(settings, "max_messages", len(texts), "Too many texts", "input")

    def prepare() -> list[Passage]:
        served.raw_text.check([part for text in texts for part in text if isinstance(part, str)])
        passages = [Passage(served.raw_text.tokenize(text, add_special=True, parse_special=True)) for text in texts]
        if most := body.most_tokens(embedder.longest):
            passages = [embedder.cut(passage, most) for passage in passages]
        rows = sum(map(len, passages)) if embedder.pooling == "none" else len(passages)
        size = np.float32().nbytes * embedder.width * rows
        check_limit(settings, "max_body_bytes", size, "Too many bytes in the vectors of these texts", "input")
        return passages

    passages, vectors = await evaluate(http, queue, prepare)
    order = settings.embd_normalize if body.embd_normalize is None else body.embd_normalize
    order = -1 if embedder.pooling == "none" else order
    scaled = await served.threads.run(lambda: [_normalised(each[..., : body.dimensions], order) for each in vectors])
    return passages, scaled


def _normalised(vector: Vector, order: int) -> Vector:
    if order < 0:
        return vector
    values = vector.astype(np.float64)
    size = np.linalg.norm(values, order) if order else np.abs(values).max() / _INT16_RANGE
    return np.asarray(values / (size or 1), np.float32)
