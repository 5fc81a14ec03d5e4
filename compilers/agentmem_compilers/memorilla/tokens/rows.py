"""A question and its passages as one row of the decoder's tokens, and a batch of rows as the selector's input."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from agentmem_compilers.memorilla.examples import SENTENCE_END
from agentmem_compilers.memorilla.tokens.selector import SelectorInput
from agentmem_compilers.models.llm.decoder import Decoder

_QUESTION_TOKENS = 128
_SCORE_SCALE = 5


@dataclass(frozen=True)
class Row:
    """`tokens` has the passages one after another, best first, and `lengths` how many tokens each one has.

    `sentence_ends` has the position after each sentence's last token.
    """

    question: list[int]
    tokens: list[int]
    lengths: list[int]
    scores: list[float]
    sentence_ends: list[int]

    @classmethod
    def of(cls, decoder: Decoder, question: str, texts: Sequence[str], scores: Sequence[float]) -> "Row":
        """Only the end of a long message is matched, since its question usually comes last."""
        tokens, lengths, sentence_ends = list[int](), [], list[int]()
        for text in texts:
            passage = tokens_of(decoder, text)
            ends = [len(tokens_of(decoder, text[: end.start()])) for end in SENTENCE_END.finditer(text)]
            sentence_ends += [len(tokens) + min(end, len(passage)) for end in (*ends, len(passage))]
            tokens += passage
            lengths.append(len(passage))
        return cls(tokens_of(decoder, question)[-_QUESTION_TOKENS:], tokens, lengths, [*scores], sentence_ends)

    def sentences(self) -> Tensor:
        """For each token [T], the number of its sentence."""
        return torch.bucketize(torch.arange(len(self.tokens)), torch.tensor(self.sentence_ends), right=True)

    def ranks(self) -> Tensor:
        """For each token [T], the rank of its passage."""
        return torch.arange(len(self.lengths)).repeat_interleave(torch.tensor(self.lengths))

    def hints(self) -> Tensor:
        """For each token [T, 3]: whether its passage is the best, how far that is behind the best, and its rarity."""
        ranks, counts = self.ranks(), Counter(self.tokens)
        behind = _SCORE_SCALE * (torch.tensor(self.scores) - self.scores[0])
        return torch.stack([ranks == 0, behind[ranks], torch.tensor([1 / counts[t] for t in self.tokens])], dim=1)


def tokens_of(decoder: Decoder, text: str) -> list[int]:
    """The leading space gives a text's first word the token that it has inside a sentence."""
    return decoder.chat.encode_text(" " + text)


@torch.no_grad()
def selector_input(decoder: Decoder, rows: Sequence[Row]) -> SelectorInput:
    tokens, mask = decoder.pad([row.tokens for row in rows], "right")
    question, question_mask = decoder.pad([row.question for row in rows], "right")
    hints = pad_sequence([row.hints() for row in rows], batch_first=True).to(decoder.device)
    sentences = pad_sequence([row.sentences() for row in rows], batch_first=True).to(decoder.device)
    embedded = decoder.embeddings
    return SelectorInput(embedded(tokens).float(), mask, hints, sentences, embedded(question).float(), question_mask)
