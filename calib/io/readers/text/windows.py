"""Cut running text into windows of so many tokens, as language models are trained and scored."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice

BLOCK_CHARACTERS = 1 << 15
"""About how much text is tokenized at once."""
_CONTEXT_CHARACTERS = 256
# A tokenizer joins nothing across a lone space between two words, nor across a line end between two. The space goes
# with the word after it. The pattern finds the last such place.
_LAST_GAP = re.compile(r".*\w(?= \w)|.*\w\n(?=\w)", re.DOTALL)


def cut(pieces: Iterable[str], encode: Callable[[str], list[int]], size: int) -> Iterator[list[int]]:
    """Consecutive windows of the text that `pieces` make up. A short last one is kept only if it is the only one."""
    tokens = chain.from_iterable(_tokens(pieces, encode))
    window = list(islice(tokens, size))
    while window:
        yield window
        window = list(islice(tokens, size))
        if len(window) < size:
            return


def _tokens(pieces: Iterable[str], encode: Callable[[str], list[int]]) -> Iterator[list[int]]:
    """The tokens of the whole text, a block at a time."""
    # Some tokenizers mark the start of a text. So a block is encoded after the end of the one before it.
    context = ""
    for block in _blocks(pieces):
        yield encode(context + block)[len(encode(context)) if context else 0 :]
        context = block[-_CONTEXT_CHARACTERS:]


def _blocks(pieces: Iterable[str]) -> Iterator[str]:
    held = ""
    for piece in pieces:
        held += piece
        if len(held) >= BLOCK_CHARACTERS:
            gap = _LAST_GAP.match(held)
            end = gap.end() if gap else len(held)
            yield held[:end]
            held = held[end:]
    if held:
        yield held
