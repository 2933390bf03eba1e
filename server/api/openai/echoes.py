"""What llama-server's replies say about the request itself: its settings and its prompt."""

import math
from typing import Any

from server.request import GenerationRequest
from server.service.service import Service
from server.service.submission import Submission


def generation_settings(service: Service, request: GenerationRequest | None = None) -> dict[str, Any]:
    """With no request, the defaults."""
    settings = {**vars(service.sampling), **(request.sampling if request else {})}
    banned = service.engine.vocabulary.end_tokens if settings["ignore_eos"] else ()
    biases = {**settings["logit_bias"], **dict.fromkeys(banned, -math.inf)}
    limit = request.max_tokens if request and request.max_tokens is not None else service.settings.n_predict
    return settings | {
        # JSON has no infinity, and llama-server's word for a random seed is the largest one.
        "logit_bias": [{"token": token, "bias": bias if bias > -math.inf else None} for token, bias in biases.items()],
        "seed": 2**32 - 1 if settings["seed"] is None else settings["seed"],
        "n_predict": limit,
        "max_tokens": limit,
        "stop": request.stop if request else (),
        "n_probs": (request and request.logprobs) or 0,
    }


async def echoes(service: Service, requests: list[GenerationRequest], submission: Submission) -> list[dict[str, Any]]:
    """One for each prompt, which is spelled out as the model reads it."""
    try:
        prompts = await service.threads.run(lambda: list(map(service.vocabulary.detokenize, submission.prompts)))
    except BaseException:
        submission.cancel()
        raise
    return [
        {"prompt": prompt, "generation_settings": generation_settings(service, request)}
        for prompt, request in zip(prompts, requests, strict=True)
    ]


async def verbose(
    service: Service, asked: bool | None, requests: list[GenerationRequest], submission: Submission
) -> dict[str, Any]:
    """The fields that `verbose` adds to a reply. As in llama-server, `-v` turns it on."""
    if not (service.settings.verbose if asked is None else asked):
        return {}
    return {"__verbose": (await echoes(service, requests, submission))[0]}
