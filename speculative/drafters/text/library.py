"""What `lookup` has read: each conversation, and each scope's replies. Nothing here crosses a cache scope."""

from collections import OrderedDict, deque
from collections.abc import Callable

from speculative.drafters.text.index import BREAK, WINDOW, Origin, TokenIndex
from speculative.drafters.text.spelling import Spelling
from speculative.drafters.text.variants import variants
from speculative.prefix import common_prefix

# Respelling this many tokens takes a few milliseconds, and a longer prompt is spread over several steps.
_CHUNK, _CHUNK_BYTES = 2048, 16384
# A list's pointer and its integer.
_BYTES_PER_LISTED_TOKEN = 40
_MOST_IDLE = 64
_MOST_REPLY_TOKENS = 1 << 17


class Conversation:
    """The index only grows. Text that a later prompt dropped stays in it, as any earlier text might."""

    def __init__(self, scope: str, spelling: Spelling) -> None:
        self.scope = scope
        self.index = TokenIndex()
        self.tokens: list[int] = []
        self.dropped = 0
        self._spelling = spelling
        self._unspelt: deque[list[int]] = deque()
        # Whether the index's last passage is the end of `tokens`.
        self._contiguous = True

    @property
    def nbytes(self) -> int:
        return self.index.nbytes + _BYTES_PER_LISTED_TOKEN * len(self.tokens)

    def take_prompt(self, prompt: list[int], shared: int) -> None:
        """The first `shared` tokens are those that it holds."""
        if shared < len(self.tokens):
            self.dropped += len(self.tokens) - shared
            del self.tokens[shared:]
            self._contiguous = False
        self._append(prompt[shared:], Origin.PROMPT)
        # Chunks overlap, so that a copy can pass from one to the next.
        starts = range(shared, len(prompt), _CHUNK)
        self._unspelt.extend(prompt[max(shared, start - WINDOW) : start + _CHUNK] for start in starts)

    def take_reply(self, tokens: list[int]) -> None:
        """`tokens` is the whole sequence, which starts with those that it holds."""
        self._append(tokens[len(self.tokens) :], Origin.REPLY)

    def respell_some(self) -> None:
        """Newest first: that is the likeliest to be quoted."""
        if self._unspelt:
            for origin, text in variants(
                self._spelling.text(self._unspelt.pop())[:_CHUNK_BYTES].decode(errors="ignore")
            ):
                self.index.extend([BREAK, *self._spelling.tokens(text.encode(errors="ignore"))], origin)
                self._contiguous = False

    def _append(self, tokens: list[int], origin: Origin) -> None:
        if not self._contiguous:
            self.index.extend([BREAK, *self.tokens[-WINDOW:]], origin)
            self._contiguous = True
        self.index.extend(tokens, origin)
        self.tokens += tokens


class Replies:
    """A scope's finished replies, each after the end of its prompt."""

    def __init__(self) -> None:
        self.index = TokenIndex()
        self._passages: deque[list[int]] = deque()

    @property
    def nbytes(self) -> int:
        return self.index.nbytes + _BYTES_PER_LISTED_TOKEN * self.index.end

    def add(self, passage: list[int], most_tokens: int) -> None:
        self._passages.append([BREAK, *passage[: most_tokens // 2]])
        if self.index.end + len(self._passages[-1]) <= most_tokens:
            self.index.extend(self._passages[-1], Origin.EARLIER)
            return
        # Dropping half at a time keeps the cost of starting over linear.
        held = sum(map(len, self._passages))
        while held > most_tokens // 2 and len(self._passages) > 1:
            held -= len(self._passages.popleft())
        self.index = TokenIndex()
        self.index.extend([token for kept in self._passages for token in kept], Origin.EARLIER)


class Library:
    """Keeps finished conversations for their next turn, and replies, within `most_bytes` in all."""

    def __init__(self, spelling: Spelling, most_bytes: int) -> None:
        self._spelling = spelling
        self._most_bytes = most_bytes
        # Least recently used first.
        self._idle: list[Conversation] = []
        self._replies: OrderedDict[str, Replies] = OrderedDict()

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self._idle) + sum(each.nbytes for each in self._replies.values())

    def borrow(self, scope: str, prompt: list[int]) -> tuple[Conversation, int]:
        """The conversation that the prompt goes on from, or a new one; and how many of its tokens are new."""
        best, most_shared = Conversation(scope, self._spelling), 0
        for conversation in self._idle:
            shared = common_prefix(conversation.tokens, prompt) if conversation.scope == scope else 0
            # Two conversations may share a system prompt. Each must keep an index of its own.
            if shared > max(most_shared, 4 * (conversation.dropped + len(conversation.tokens) - shared)):
                best, most_shared = conversation, shared
        if most_shared:
            self._idle.remove(best)
        best.take_prompt(prompt, most_shared)
        return best, len(prompt) - most_shared

    def replies(self, scope: str) -> TokenIndex | None:
        replies = self._replies.get(scope)
        return replies.index if replies else None

    def forget(self, unwanted: Callable[[str], bool]) -> None:
        self._idle = [conversation for conversation in self._idle if not unwanted(conversation.scope)]
        for scope in list(filter(unwanted, self._replies)):
            del self._replies[scope]

    def give_back(self, conversation: Conversation, prompt_length: int) -> None:
        if not self._most_bytes:
            return
        self._idle.append(conversation)
        if len(conversation.tokens) > prompt_length:
            replies = self._replies.setdefault(conversation.scope, Replies())
            self._replies.move_to_end(conversation.scope)
            most_tokens = min(_MOST_REPLY_TOKENS, self._most_bytes // (8 * _BYTES_PER_LISTED_TOKEN))
            replies.add(conversation.tokens[max(0, prompt_length - WINDOW) :], most_tokens)
        while len(self._replies) > _MOST_IDLE or 2 * sum(r.nbytes for r in self._replies.values()) > self._most_bytes:
            self._replies.popitem(last=False)
        while len(self._idle) > _MOST_IDLE or self.nbytes > self._most_bytes:
            del self._idle[0]
