"""Reranking, in the shape of Jina and Cohere, and in that of Text Embeddings Inference."""

from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, Field

from server.api.editors import shapes
from server.api.editors.passes import Truncating, evaluate, get_queue, usage
from server.api.exchange import get_served, json_reply, read_body
from server.api.inputs.fields import Body, Items, RefusingBody
from server.api.inputs.refusals import each
from server.api.openapi import describe
from server.errors import RequestError
from server.service.limits import check_limit, check_text

router = APIRouter()


class Document(Body):
    text: str


class RerankBody(Truncating, RefusingBody):
    refused = each("the model's template has its own, so put yours in the query", "instruction")

    query: str
    documents: Items[str | Document] | None = None
    texts: Items[str] | None = Field(None, description="In place of documents. The reply is then a bare list.")
    model: str | None = Field(None, description="Any name is accepted.")
    top_n: int | None = Field(
        None, ge=0, validation_alias=AliasChoices("top_n", "top_k"), description="Give only the best so many."
    )
    max_tokens_per_doc: int | None = Field(None, ge=1, description="Cut each document to so many tokens.")
    return_documents: bool | None = None
    return_text: bool | None = Field(None, description="return_documents, for texts.")


@router.post("/rerank", include_in_schema=False)
@router.post("/reranking", include_in_schema=False)
@router.post("/v1/reranking", include_in_schema=False)
@router.post("/v1/rerank", openapi_extra=describe(RerankBody, shapes.Rankings))
async def rerank(http: Request) -> Response:
    """Score each document as an answer to the query, and list the best first."""
    served = get_served(http)
    queue, body = get_queue(served, ranks=True), await read_body(http, RerankBody)
    texts = body.texts or [one if isinstance(one, str) else one.text for one in body.documents or ()]
    if not texts:
        raise RequestError("documents must be a list of at least one text.", param="documents")
    check_limit(served.settings, "max_messages", len(texts), "Too many documents", "documents")
    check_text(len(body.query) * len(texts) + sum(map(len, texts)), served.settings)
    limits = body.max_tokens_per_doc, body.most_tokens(queue.embedder.longest)
    passages, scores = await evaluate(http, queue, lambda: queue.embedder.pairs(body.query, texts, *limits))
    best = sorted(enumerate(float(score[0]) for score in scores), key=lambda pair: -pair[1])[: body.top_n]

    def reply() -> Any:
        if body.texts:
            return [
                {"index": at, "score": score} | ({"text": texts[at]} if body.return_text else {}) for at, score in best
            ]
        results = [
            {"index": at, "relevance_score": score}
            | ({"document": {"text": texts[at]}} if body.return_documents else {})
            for at, score in best
        ]
        return {"object": "list", "model": served.model_name, "results": results, "usage": usage(passages)}

    return await json_reply(reply)
