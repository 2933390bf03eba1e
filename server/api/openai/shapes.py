"""The replies, for the OpenAPI description. Routes build plain dicts, and the tests hold those to these models."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, RootModel

from server.events import FinishReason


class Shape(BaseModel):
    model_config = ConfigDict(protected_namespaces=())


class SourceCounts(Shape):
    drafted: int
    accepted: int


class Timings(Shape):
    cache_n: int
    prompt_n: int = Field(description="Prompt tokens that were evaluated: those from the cache are not counted.")
    prompt_ms: float
    prompt_per_token_ms: float
    prompt_per_second: float
    predicted_n: int
    predicted_ms: float = Field(description="From the first token to the last.")
    predicted_per_token_ms: float
    predicted_per_second: float
    draft_n: int
    draft_n_accepted: int
    drafts: dict[str, SourceCounts] = Field(description="By the drafter that proposed them.")
    queue_ms: float
    tries: int = Field(description="Over 1 if this reply was sampled in place of one that broke its schema.")


class PromptDetails(Shape):
    cached_tokens: int


class CompletionDetails(Shape):
    reasoning_tokens: int
    accepted_prediction_tokens: int
    rejected_prediction_tokens: int


class Usage(Shape):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails
    completion_tokens_details: CompletionDetails


class Alternative(Shape):
    id: int
    token: str
    bytes: list[int]
    logprob: float


class Logprob(Alternative):
    top_logprobs: list[Alternative]


class SampledAlternative(Shape):
    id: int
    token: str
    bytes: list[int]
    prob: float


class Prob(SampledAlternative):
    top_probs: list[SampledAlternative]


class Logprobs(Shape):
    content: list[Logprob | Prob]


class TextLogprobs(Logprobs):
    tokens: list[str]
    token_logprobs: list[float | None] = Field(description="The first token of an echoed prompt has none.")
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class Function(Shape):
    name: str
    arguments: str


class Call(Shape):
    id: str
    type: Literal["function"]
    function: Function


class Custom(Shape):
    name: str
    input: str


class CustomCall(Shape):
    id: str
    type: Literal["custom"]
    custom: Custom


class Message(Shape):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str = ""
    tool_calls: list[Call | CustomCall] = []
    function_call: Function | None = None


class ChatChoice(Shape):
    index: int
    message: Message
    logprobs: Logprobs | None
    finish_reason: FinishReason | Literal["function_call"]


class TextChoice(Shape):
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: FinishReason


class Completion(Shape):
    id: str
    created: int
    model: str
    system_fingerprint: str
    usage: Usage
    timings: Timings


class ChatCompletion(Completion):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class TextCompletion(Completion):
    object: Literal["text_completion"]
    choices: list[TextChoice]


class NativeCompletion(Shape):
    index: int
    content: str
    tokens: list[int]
    stop: Literal[True]
    id_slot: int
    model: str
    prompt: str
    generation_settings: dict[str, Any]
    tokens_predicted: int
    tokens_evaluated: int
    tokens_cached: int
    has_new_line: bool
    truncated: bool = Field(description="The reply has filled the context.")
    stop_type: Literal["eos", "limit", "word"]
    stopping_word: str
    timings: Timings
    completion_probabilities: list[Logprob | Prob] = []


class ChosenFields(RootModel[dict[str, Any]]):
    """What `response_fields` asked for."""


class NativeCompletions(RootModel[NativeCompletion | ChosenFields | list[NativeCompletion | ChosenFields]]):
    pass


class Piece(Shape):
    id: int
    piece: str | list[int] = Field(description="Bytes, where they are not UTF-8 by themselves.")


class Tokens(Shape):
    tokens: list[int] | list[Piece]


class Detokenized(Shape):
    content: str


class RenderedPrompt(Shape):
    prompt: str


class TokenCount(Shape):
    object: Literal["response.input_tokens"]
    input_tokens: int


class Health(Shape):
    status: Literal["ok"]


class Model(Shape):
    id: str
    aliases: list[str]
    tags: list[str]
    object: Literal["model"]
    created: int
    owned_by: str
    architecture: dict[str, list[str]]
    context_length: int = Field(description="The most tokens in one request, prompt and reply together.")
    max_model_len: int
    meta: dict[str, int]
    type: Literal["model"]
    display_name: str
    created_at: str
    lifecycle: Literal["active"]
    max_input_tokens: int


class ModelList(Shape):
    object: Literal["list"]
    data: list[Model]
    models: list[dict[str, Any]]
    has_more: bool
    first_id: str
    last_id: str


class Defaults(Shape):
    n_ctx: int
    params: dict[str, Any]


class Props(Shape):
    default_generation_settings: Defaults
    total_slots: int
    model_alias: str
    model_path: str
    modalities: dict[str, bool]
    endpoint_slots: bool = False
    endpoint_metrics: bool
    chat_template: str | None = None
    chat_template_caps: dict[str, bool] | None = None
    chat_dialect: str | None = None
    chat_thinks: bool | None = None
    bos_token: str
    eos_token: str
    build_info: str
    is_sleeping: bool
    engine: dict[str, Any] | None = Field(None, description="Absent for a model that only embeds or ranks.")
    embedding: dict[str, Any] | None


class Price(Shape):
    rows: int
    seconds: float


class Status(Shape):
    model: str
    context: int
    prices: list[Price]
    memory: dict[str, int]
    slots: list[dict[str, Any]]
    queue: dict[str, Any]
    cache: dict[str, Any]
