"""Ollama's routes that write and embed."""

import time

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from server.api.editors.embeddings import EmbeddingBody, embed
from server.api.exchange import (
    PRESET,
    EventStream,
    collect,
    get_served,
    get_service,
    json_reply,
    owner,
    read_body,
    request_id,
    while_connected,
)
from server.api.inputs.refusals import unsupported
from server.api.ollama import listing
from server.api.ollama.framing import FRAMING
from server.api.ollama.reply import ReplyWriter, nanoseconds, without_reply
from server.api.ollama.schema import ChatBody, EmbedBody, EmbeddingsBody, GenerateBody, WithOptions, Writing
from server.api.ollama.translate import chat_input, generate_input, translate
from server.api.openai.prompts import filling
from server.api.openapi import describe
from server.chat.prompt.infill import Gap, can_infill
from server.request import Conversation, GenerationRequest

router = APIRouter(tags=["Ollama"])
router.include_router(listing.router)
router.include_router(listing.about_the_server)


@router.post("/api/chat", openapi_extra=describe(ChatBody, streams=FRAMING.stream_type))
async def chat(http: Request) -> Response:
    """Answer a conversation. One that is too long is refused, and never cut."""
    body = await read_body(http, ChatBody)
    name = _checked(http, body)
    if not body.messages:
        return JSONResponse(without_reply(name, "load", chat=True))
    request = translate(body, chat_input(body), request_id(http), owner(http))
    return await _reply(http, body, request, ReplyWriter(name, chat=True))


@router.post("/api/generate", openapi_extra=describe(GenerateBody, streams=FRAMING.stream_type))
async def generate(http: Request) -> Response:
    """Answer one prompt, continue it if it is `raw`, or fill in before a `suffix`."""
    body = await read_body(http, GenerateBody)
    name = _checked(http, body)
    if not (body.prompt or body.suffix):
        return JSONResponse(without_reply(name, "load", chat=False))
    service, source = get_service(http), generate_input(body)
    request = translate(body, source, request_id(http), owner(http))
    if body.suffix:
        if not can_infill(service.vocabulary):
            raise unsupported("suffix", "this model has no tokens for filling in")
        request = await filling(service, request, Gap(body.prompt or "", body.suffix))
    history = source.messages if isinstance(source, Conversation) else ()
    return await _reply(http, body, request, ReplyWriter(name, chat=False, history=history))


@router.post("/api/embed", openapi_extra=describe(EmbedBody))
async def embed_texts(http: Request) -> Response:
    """A vector of length 1 for each text. A long text is cut, unless `truncate` is false."""
    began, body = time.perf_counter(), await read_body(http, EmbedBody)
    name = _checked(http, body)
    if not body.input:
        return JSONResponse({"model": name, "embeddings": []})
    asked = {"truncate": body.truncate is not False, "dimensions": body.dimensions or None, "embd_normalize": 2}
    passages, vectors = await embed(http, EmbeddingBody.model_validate({"input": body.input, **asked}))
    figures = {"total_duration": nanoseconds(time.perf_counter() - began), "load_duration": 0}
    figures["prompt_eval_count"] = sum(map(len, passages))
    return await json_reply(lambda: {"model": name, "embeddings": (each.tolist() for each in vectors), **figures})


@router.post("/api/embeddings", openapi_extra=describe(EmbeddingsBody))
async def embed_text(http: Request) -> Response:
    """The older route: one vector, not normalised."""
    body = await read_body(http, EmbeddingsBody)
    _checked(http, body)
    if not body.prompt:
        return JSONResponse({"embedding": []})
    asked = {"input": body.prompt, "truncate": True, "embd_normalize": -1}
    _, [vector] = await embed(http, EmbeddingBody.model_validate(asked))
    return await json_reply(lambda: {"embedding": vector.tolist()})


def _checked(http: Request, body: WithOptions) -> str:
    """Refuses what cannot be honoured, and returns the name that the reply carries."""
    served = get_served(http)
    if body.keep_alive == 0 and PRESET not in http.scope:
        raise unsupported("keep_alive", "this server cannot unload its model; start it with --sleep-idle-seconds")
    if body.options and (body.options.num_ctx or 0) > served.context_limit:
        advice = (
            f"the model has {served.context_limit} tokens of context here; for more, give -c as a flag or in a preset"
        )
        raise unsupported("options.num_ctx", advice)
    return body.model or served.model_name


async def _reply(http: Request, body: Writing, request: GenerationRequest, writer: ReplyWriter) -> Response:
    submission = await while_connected(http, get_service(http).start(request))
    if body.stream is not False:
        return EventStream(submission, writer, FRAMING)
    [reply] = await collect(http, submission)
    return await json_reply(lambda: writer.line(reply.events))
