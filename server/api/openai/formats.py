"""The many ways in which a completion request can say what form its answer must have."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, Json

from server.api.inputs.fields import Body, Items, RefusingBody, json_format, short_json
from server.api.inputs.refusals import each, unsupported
from server.errors import RequestError
from server.request import OutputFormat

Schema = dict[str, Any] | Annotated[Json[dict[str, Any]], BeforeValidator(short_json)]


class NamedSchema(Body):
    schema_: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = Field(None, description="The answer's keys come in the schema's order.")


class ResponseFormat(NamedSchema):
    """llama-server also takes a `schema` beside the type."""

    type: Literal["text", "json_object", "json_schema"] | None = None
    json_schema: NamedSchema | None = None


class StructuredOutputs(RefusingBody):
    refused = each("send json, choice or a GBNF grammar in structured_outputs", "regex", "structural_tag")

    json_: Schema | None = Field(None, alias="json")
    json_object: bool | None = None
    choice: Items[str] | None = None
    grammar: str | None = None


class FormatFields(Body):
    response_format: ResponseFormat | None = None
    json_schema: dict[str, Any] | None = None
    grammar: str | None = Field(None, description="A GBNF grammar that the answer must follow.")
    structured_outputs: StructuredOutputs | None = Field(None, description="vLLM's field.")
    guided_json: Schema | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None
    format: str | dict[str, Any] | None = Field(None, description="Ollama's field: `json`, or a schema.")

    def output_format(self) -> OutputFormat | None:
        wanted, grammar = self._json_format(), self._grammar()
        if wanted is None:
            return OutputFormat(grammar=grammar) if grammar else None
        if grammar:
            raise RequestError("Give either a grammar or a JSON format, not both.", param="grammar")
        return wanted

    def _json_format(self) -> OutputFormat | None:
        if isinstance(self.format, str) and self.format not in ("", "json"):
            raise unsupported("format", "it takes `json` or a schema")
        asked, vllm = self.response_format or ResponseFormat(schema=None, strict=None), self._vllm
        # These hold whatever the type. A `json_schema` object always promises a schema.
        bare = [self.json_schema, vllm.json_, self.guided_json, self.format]
        # As in llama-server, the schema in its proper place stands for the one beside the type.
        wrapped = asked.json_schema.schema_ if asked.json_schema else None
        schemas = [each for each in (asked.schema_ if wrapped is None else wrapped, *bare) if isinstance(each, dict)]
        if any(schema != schemas[0] for schema in schemas):
            raise RequestError("The request gives two different schemas for the answer.", param="response_format")
        kind: str | None = "json_object" if self.format == "json" or vllm.json_object else asked.type
        if any(isinstance(schema, dict) for schema in bare) or (asked.json_schema and not schemas):
            kind = "json_schema"
        strict = asked.strict or (asked.json_schema or asked).strict
        return json_format(kind, schemas[0] if schemas else None, "response_format.json_schema.schema", strict)

    def _grammar(self) -> str | None:
        choices = (_one_of(words) for words in (self._vllm.choice, self.guided_choice) if words)
        grammars = set(filter(None, (self.grammar, self._vllm.grammar, self.guided_grammar, *choices)))
        if len(grammars) > 1:
            raise RequestError("The request gives two different grammars for the answer.", param="grammar")
        return grammars.pop() if grammars else None

    @property
    def _vllm(self) -> StructuredOutputs:
        return self.structured_outputs or StructuredOutputs(json=None)


def _one_of(words: list[str]) -> str:
    literals = ("".join(f"\\U{ord(character):08x}" for character in word) for word in words)
    return "root ::= " + " | ".join(f'"{literal}"' for literal in literals)
