"""A query and a document, as a reranker reads them."""

import re

from speculative.llama.embedding import Passage
from speculative.llama.vocabulary import Vocabulary

_PLACES = re.compile(r"\{(query|document)\}")


class PairFormat:
    """The spelling of a control token in either text stays text."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._template: list[str | int] = []
        if template := vocabulary.metadata.get("tokenizer.chat_template.rerank"):
            special = vocabulary.special_tokens
            spellings = "|".join(map(re.escape, sorted(special, key=len, reverse=True))) or "(?!)"
            self._template = [special.get(part, part) for part in re.split(f"({spellings})", template) if part]

    def passages(self, query: str, documents: list[str]) -> list[Passage]:
        if self._template:
            return [self._filled({"query": query, "document": document}) for document in documents]
        vocabulary = self._vocabulary

        def marker(token: int | None, wanted: bool) -> list[int]:
            return [token] if wanted and token is not None else []

        end = marker(vocabulary.sep if vocabulary.eos is None else vocabulary.eos, vocabulary.add_eos)
        first = [
            *marker(vocabulary.bos, vocabulary.add_bos),
            *vocabulary.tokenize(query),
            *end,
            *marker(vocabulary.sep, vocabulary.add_sep),
        ]
        return [Passage([*first, *vocabulary.tokenize(document), *end], len(first)) for document in documents]

    def cut_passage(self, query: str, document: str, per_document: int | None, in_all: int | None) -> Passage:
        tokens = self._vocabulary.tokenize(document)
        kept = min(len(tokens), per_document or len(tokens))
        while True:
            (passage,) = self.passages(
                query, [self._vocabulary.detokenize(tokens[:kept]) if tokens[kept:] else document]
            )
            # A document that is cut may be split into other tokens, so its passage is measured again.
            if not (kept and in_all and len(passage) > in_all):
                return passage
            kept = max(0, kept - (len(passage) - in_all))

    def _filled(self, texts: dict[str, str]) -> Passage:
        tokens = []
        for part in self._template:
            if isinstance(part, int):
                tokens.append(part)
            else:
                tokens += self._vocabulary.tokenize(_PLACES.sub(lambda place: texts[place[1]], part))
        return Passage(tokens)
