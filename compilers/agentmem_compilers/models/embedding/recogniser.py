"""A token classifier that finds people's names in text."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoModelForTokenClassification, AutoTokenizer, logging

from agentmem_compilers.models.hub import ModelFiles, without_bars
from agentmem_compilers.models.kernels.cpu import use_onednn
from agentmem_compilers.models.settings import ModelSettings
from agentmem_compilers.progress import Progress, Step, silent
from agentmem_stores.errors import ModelError, first_line

_PERSON = re.compile(r"(?i)(?:[bieslu]-)?per(?:son)?")
_WORD = re.compile(r"[^\W\d_]{2,}")
_TYPED_WORD = re.compile(r"(?<![^\s(\"])[^\W\d_]{2,}(?=[.,;:!?)\"]*(?:\s|$)|['\u2019])")  # not in a path or in code
_WINDOW = 256  # tokens
_OVERLAP = 32
_TEXTS_AT_ONCE = 16
# The model takes many a rare name for a place or a firm, so a small probability is enough for a rare capitalised word.
_POSSIBLE = 0.02
_LIKELY = 0.5


class NameRecogniser:
    """It runs in fp32 on the CPU, so it waits for no GPU, and finds the same names whatever the job's device."""

    def __init__(self, files: ModelFiles, settings: ModelSettings, progress: Progress = silent) -> None:
        options: dict[str, Any] = {"trust_remote_code": settings.trust_remote_code}
        verbosity = logging.get_verbosity()
        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(files.folder, **options)
            logging.set_verbosity_error()  # it would list the pooler's weights, which no classifier of tokens uses
            with without_bars():
                self._model, report = AutoModelForTokenClassification.from_pretrained(
                    files.folder, dtype=torch.float32, use_safetensors=True, output_loading_info=True, **options
                )
            labels = self._model.config.id2label
            self._people = torch.tensor([number for number, label in labels.items() if _PERSON.fullmatch(label)])
            if report["missing_keys"] or not len(self._people):
                raise ValueError("it has no head that labels a token as PER or PERSON")
        except (OSError, ValueError, ImportError, RuntimeError, SafetensorError) as error:
            raise ModelError(f"cannot load {files.identity.name} as a recogniser: {first_line(error)}") from error
        finally:
            logging.set_verbosity(verbosity)
        use_onednn(self._model)
        self._progress, self._vocabulary = progress, self._tokenizer.get_vocab()

    def names(self, texts: Collection[str]) -> dict[str, set[str]]:
        """Return, for each text, the words of the names in it, in each letter case in which they may be typed."""
        found: dict[str, set[str]] = {text: set() for text in texts}
        # Texts of like length need little padding.
        worded = sorted(filter(_WORD.search, found), key=lambda text: (len(text), text))
        for start in range(0, len(worded), _TEXTS_AT_ONCE):
            batch = worded[start : start + _TEXTS_AT_ONCE]
            for text, chances in zip(batch, self._chances([*map(self._with_capitals, batch)]), strict=True):
                for word in _WORD.finditer(text):
                    is_unlikely = word[0].islower() or self._is_ordinary(word[0])
                    if max(chances[word.start() : word.end()]) > (_LIKELY if is_unlikely else _POSSIBLE):
                        found[text] |= self._spellings(word[0])
            self._progress(Step("looking for names", start + len(batch), len(worded)))
        return found

    def _with_capitals(self, text: str) -> str:
        """The model goes by capitals. So in a text that was typed without them, each unusual word gets one."""
        if " " not in text or any(word[0].istitle() for word in _TYPED_WORD.finditer(text, 1)):
            return text

        def capitalised(word: re.Match[str]) -> str:
            spelling = word[0][0].upper() + word[0][1:]
            return word[0] if self._is_ordinary(word[0]) or len(spelling) != len(word[0]) else spelling

        return _TYPED_WORD.sub(capitalised, text)

    @torch.inference_mode()
    def _chances(self, texts: Sequence[str]) -> list[list[float]]:
        """Return the probability that each character is part of a name. A long text is read in windows that overlap."""
        windows = self._tokenizer(
            [text.encode(errors="replace").decode() for text in texts],
            truncation=True,
            max_length=_WINDOW,
            stride=_OVERLAP,
            padding=True,
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
            return_tensors="pt",
        )
        chances = [[0.0] * len(text) for text in texts]
        for rows in torch.arange(len(windows["input_ids"])).split(_TEXTS_AT_ONCE):
            logits = self._model(windows["input_ids"][rows], windows["attention_mask"][rows]).logits  # [B, T, labels]
            of_tokens = logits.softmax(dim=-1)[..., self._people].sum(dim=-1)  # [B, T]
            for row, token_chances in zip(rows, of_tokens.tolist(), strict=True):
                of_text = chances[windows["overflow_to_sample_mapping"][row]]
                for (start, end), chance in zip(windows["offset_mapping"][row].tolist(), token_chances, strict=True):
                    of_text[start:end] = [max(chance, earlier) for earlier in of_text[start:end]]
        return chances

    def _is_ordinary(self, word: str) -> bool:
        """Whether the model's vocabulary has the word in lower case, as it has "will" and "mark"."""
        return word.lower() in self._vocabulary

    def _spellings(self, word: str) -> set[str]:
        spellings = {word.title(), word.upper(), word}
        return spellings if self._is_ordinary(word) else spellings | {word.lower()}
