"""The fields that chat, text and llama-server's native completions have in common."""

from typing import Any, Literal

from pydantic import Field

from server.api.fields import Body, EngineFields, Items, TokenLimit, json_format, stop_strings, token_limit
from server.errors import RequestError
from server.request import Conversation, GenerationRequest, OutputFormat


class NamedSchema(Body):
    schema_: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(NamedSchema):
    """llama-server also takes a `schema` beside the type."""

    type: Literal["text", "json_object", "json_schema"] | None = None
    json_schema: NamedSchema | None = None


class StreamOptions(Body):
    include_usage: bool | None = None


class CompletionFields(EngineFields):
    model: str | None = Field(None, description="Any name is accepted.")
    max_completion_tokens: TokenLimit | None = None
    max_tokens: TokenLimit | None = None
    n_predict: TokenLimit | None = None
    stop: str | Items[str] | None = None
    n: int | None = Field(None, ge=1)
    n_cmpl: int | None = Field(None, ge=1, description="llama-server's name for n.")
    n_probs: int | None = Field(None, ge=0, description="llama-server's way to ask for log probabilities.")
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    return_progress: bool | None = Field(None, description="Stream `prompt_progress` while the prompt is read.")
    response_format: ResponseFormat | None = None
    json_schema: dict[str, Any] | None = None
    grammar: str | None = Field(None, description="A GBNF grammar that the answer must follow.")

    @property
    def choices(self) -> int:
        return self.n or self.n_cmpl or 1

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def request(
        self, request_id: str, owner: str, source: Conversation | str | tuple[int, ...], logprobs: int | None
    ) -> GenerationRequest:
        return GenerationRequest(
            id=request_id,
            owner=owner,
            input=source,
            max_tokens=token_limit(self.n_predict, self.max_completion_tokens, self.max_tokens),
            stop=stop_strings(self.stop),
            n=self.choices,
            logprobs=(self.n_probs or None) if logprobs is None else logprobs,
            output_format=self._output_format(),
            **self.engine_options(),
        )

    def _output_format(self) -> OutputFormat | None:
        asked = self.response_format or ResponseFormat(schema=None)
        places = (asked.json_schema and asked.json_schema.schema_, asked.schema_, self.json_schema)
        schemas = [schema for schema in places if isinstance(schema, dict)]
        if any(schema != schemas[0] for schema in schemas):
            raise RequestError("The request gives two different schemas for the answer.", param="response_format")
        # llama-server's own `json_schema` holds whatever the type. A `json_schema` object always promises a schema.
        kind = "json_schema" if self.json_schema is not None or (asked.json_schema and not schemas) else asked.type
        wanted = json_format(kind, schemas[0] if schemas else None, "response_format.json_schema.schema")
        if wanted is None:
            return OutputFormat(grammar=self.grammar) if self.grammar else None
        if self.grammar:
            raise RequestError("Give either a grammar or a JSON format, not both.", param="grammar")
        return wanted
