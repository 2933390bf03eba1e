"""One model's way of writing conversations."""

from dataclasses import dataclass

from server.chat.decoder import ReplyDecoder
from server.chat.markers import unguard
from server.chat.prompt import Prompt
from server.chat.settings import ChatSettings
from server.chat.template import TemplateError, load_template
from server.chat.tokenizer import PromptTokenizer
from server.errors import RequestError
from server.request import GenerationRequest
from speculative import Sampler, SamplingParams, Vocabulary


@dataclass(frozen=True)
class Prepared:
    text: str
    tokens: tuple[int, ...]
    boundaries: tuple[int, ...]
    _vocabulary: Vocabulary
    _request: GenerationRequest

    def decoder(self, sampling: SamplingParams, max_tokens: int | None) -> ReplyDecoder:
        sampler = Sampler(self._vocabulary, sampling, self.tokens)
        return ReplyDecoder(self._vocabulary, sampler, self._request, max_tokens)


class ChatFormat:
    dialect_name = "generic"

    def __init__(self, vocabulary: Vocabulary, settings: ChatSettings) -> None:
        self._vocabulary = vocabulary
        self._template = load_template(vocabulary, settings)
        self.template_source = self._template.source
        self._tokenizer = PromptTokenizer(vocabulary, self.template_source, ())

    def prepare(self, request: GenerationRequest) -> Prepared:
        prompt = self.render(request)
        return Prepared(prompt.text, prompt.tokens, prompt.boundaries, self._vocabulary, request)

    def render(self, request: GenerationRequest) -> Prompt:
        vocabulary, given = self._vocabulary, request.input
        if not given:
            raise RequestError("The prompt is empty.", param="prompt")
        if isinstance(given, str):
            return Prompt(given, tuple(vocabulary.tokenize(given, add_special=True, parse_special=True)))
        if isinstance(given, tuple):
            if not all(0 <= token < vocabulary.size for token in given):
                raise RequestError(f"Token ids must be from 0 to {vocabulary.size - 1}.", param="prompt")
            return Prompt(vocabulary.detokenize(given), given)
        messages = [{"role": m.role, "content": self._tokenizer.guard.text(m.content)} for m in given.messages]
        try:
            text = self._template.render({"messages": messages, "add_generation_prompt": True})
        except TemplateError as error:
            raise RequestError(f"The chat template refused the request: {error}", param="messages") from None
        tokens, _ = self._tokenizer.tokenize(text, (), request.owner)
        if vocabulary.add_bos and vocabulary.bos is not None and tokens[:1] != [vocabulary.bos]:
            tokens.insert(0, vocabulary.bos)
        return Prompt(unguard(text), tuple(tokens))
