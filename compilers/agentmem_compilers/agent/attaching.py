"""A skill on the user's own transformers model, under its plain `generate`."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import BatchEncoding, Cache, LogitsProcessorList

from agentmem_compilers.agent.agent import Budget, gather
from agentmem_compilers.models.decoding.batch import at_last_token, edits_of
from agentmem_compilers.models.decoding.replies import ReplyBuilder
from agentmem_compilers.models.decoding.sampling import new_matcher, restricted
from agentmem_compilers.models.generator import Reply
from agentmem_compilers.models.hub import ModelFiles, find_artifact, find_on_disk
from agentmem_compilers.models.llm.decoder import Decoder, Prompt
from agentmem_compilers.models.request import Request
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.settings import ModelSettings
from agentmem_compilers.progress import silent
from agentmem_compilers.skill.source import SkillMemory
from agentmem_stores.errors import InputError
from agentmem_stores.identity import ModelIdentity, fingerprint_weights
from agentmem_stores.skill_library import open_library
from agentmem_stores.sources.messages import Message, calls_of
from agentmem_stores.sources.questions import Question

Chat = str | Sequence[dict[str, Any]]
"""A user's one turn, or messages as a chat template takes them."""


class Attachment:
    """`system` is the system message to use: yours, and then `text`, the part of the skill that stays text."""

    def __init__(self, decoder: Decoder, memory: SkillMemory, system: str) -> None:
        self._decoder, self._memory, self._given_system = decoder, memory, system
        (self._request,), ((part,),) = gather([memory], [Question.of("?")], system, Budget())
        self.system, self.text = self._request.system, part.text
        self._has_looked_up = False
        self._prompt_tokens: int | None = None
        self._edited_columns = 1

    def messages(self, conversation: Chat) -> list[dict[str, Any]]:
        """The conversation for a chat template, with `system` and any passages of the skill that it needs."""
        request = self._request_for(conversation)
        return [{"role": "system", "content": request.system}, *(turn.record() for turn in request.turns)]

    def encode(self, conversations: Sequence[Chat]) -> BatchEncoding:
        """The arguments of `generate`, with exactly the tokens that `ask` would use."""
        if isinstance(conversations, str):
            conversations = [conversations]
        prompts = [self._decoder.prompt(self._request_for(conversation)) for conversation in conversations]
        tokens, mask = self._decoder.pad([prompt.tokens for prompt in prompts], "left")
        return BatchEncoding({"input_ids": tokens, "attention_mask": mask.long()})

    def reply(self, new_tokens: Sequence[int] | Tensor) -> Reply:
        """The `text` and `tool_calls` in one row of new tokens."""
        builder = ReplyBuilder(self._decoder, Prompt([], toolset=self._request.toolset), None)
        for token in map(int, new_tokens):
            builder.add(token)
            if token in self._decoder.stop_tokens:
                break
        return builder.finish()

    @contextmanager
    def applied(self) -> Iterator[None]:
        decoder, request = self._decoder, self._request
        model, generate, replaced = decoder.model, decoder.model.generate, vars(decoder.model).get("generate")
        if getattr(generate, "has_a_skill", False):
            raise InputError("this model has a skill attached already; name both in one call, as skill='a,b'")

        def generate_with_skill(*args: Any, **kwargs: Any) -> Any:
            try:
                return generate(*args, **self._generate_kwargs(args, kwargs))
            finally:
                self._prompt_tokens = None

        generate_with_skill.has_a_skill = True  # type: ignore[attr-defined]
        edits = at_last_token(edits_of([Prompt([], hooks=request.hooks)]), lambda: self._edited_columns)
        with ExitStack() as stack:
            stack.enter_context(model.register_forward_pre_hook(self._before_pass, with_kwargs=True))
            stack.enter_context(decoder.editing(*edits))
            if request.weights:
                stack.enter_context(request.weights.applied())
            model.generate = generate_with_skill
            stack.callback(lambda: setattr(model, "generate", replaced) if replaced else delattr(model, "generate"))
            yield

    def _request_for(self, conversation: Chat) -> Request:
        records = [{"role": "user", "content": conversation}] if isinstance(conversation, str) else conversation
        turns = tuple(
            Message(
                record["role"],
                record.get("content") or "",
                calls_of(record.get("tool_calls")),
                record.get("tool_call_id") or "",
            )
            for record in records
        )
        if Request.of(turns, self._given_system).system != self._given_system:
            raise InputError(
                "the conversation has another system message than the skill was attached for; give system="
            )
        self._has_looked_up = True
        return gather([self._memory], [Question("1", turns)], self._given_system, Budget())[0][0]

    def _generate_kwargs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The keyword arguments for `generate`, with the grammar of tool calls if the skill has tools.

        A call in which part of the skill would be lost is refused.
        """
        tokens = _first_given([*args[:1], kwargs.get("inputs"), kwargs.get("input_ids")])
        inputs, mask = _first_given([kwargs.get("inputs_embeds"), tokens]), kwargs.get("attention_mask")
        if inputs is None or (mask is not None and not mask[:, -1].all()):
            raise InputError("a skill starts at the prompt's last token; give a prompt, and pad it on the left")
        rows = [] if tokens is None else tokens.tolist()
        lacks_text = any(self.text.strip() not in self._decoder.chat.tokenizer.decode(row) for row in rows)
        if lacks_text or (self._memory.has_passages and not self._has_looked_up):
            raise InputError("part of this skill stays text; make the prompt with the attachment's messages or encode")
        self._prompt_tokens = inputs.shape[1]
        if self._request.toolset is None:
            return kwargs
        if max(kwargs.get("num_beams") or 1, getattr(kwargs.get("generation_config"), "num_beams", 1) or 1) > 1:
            raise InputError("a skill that calls tools cannot be used with num_beams")
        processors = [*(kwargs.get("logits_processor") or ()), _GrammarProcessor(self._decoder, self._request)]
        return kwargs | {"logits_processor": LogitsProcessorList(processors)}

    def _before_pass(self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Count the columns of this forward pass that the skill edits: those from the prompt's last token on.

        A pass may hold a chunk of the prompt, several drafted tokens, or with no cache the whole reply so far.
        """
        columns = _first_given([*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")]).shape[1]
        self._edited_columns = 1
        if columns > 1 and self._prompt_tokens is not None:
            cached = sum(int(value.get_seq_length()) for value in kwargs.values() if isinstance(value, Cache))
            self._edited_columns = max(0, cached + columns - (self._prompt_tokens - 1))


class _GrammarProcessor:
    def __init__(self, decoder: Decoder, request: Request) -> None:
        self._decoder, self._toolset = decoder, request.toolset
        self._matchers: list[Any] = []

    def __call__(self, tokens: Tensor, logits: Tensor) -> Tensor:
        """Tokens [B, T] so far and logits [B, V]. A row that has ended gets padding, which the grammar must not see."""
        if not self._matchers:
            self._matchers = [new_matcher(self._decoder, None, self._toolset) for _ in range(len(logits))]
        else:
            for row, token in enumerate(tokens[:, -1].tolist()):
                if token in self._decoder.stop_tokens:
                    self._matchers[row] = None
                elif self._matchers[row] is not None:
                    self._matchers[row].consume_token(token)
        return restricted(logits, self._matchers)


@contextmanager
def attached(
    model: Any, tokenizer: Any, path: Path, skill: str | None, system: str, allow_model_mismatch: bool
) -> Iterator[Attachment]:
    library = open_library(find_artifact(path, silent)).require_sound()
    if skill is None and len(library.skills) > 1:
        raise InputError(f"{path} has several skills; give skill= one of {', '.join(library.names[:20])}")
    settings = ModelSettings(device="cpu", allow_model_mismatch=allow_model_mismatch)
    with Runtime(settings) as runtime:
        files = _files_of(model)
        runtime.adopt(_unfrozen_decoder(model, tokenizer, files.identity), files)
        memory = SkillMemory(library, runtime, skill=skill or library.names[0])
        memory.prepare([replace(Question.of("?"), skill=skill)])
        if changed := memory.changed_by(system):
            raise InputError(f"--system is a changed copy of the text of {changed[0]}; compile the new prompt")
        with (attachment := Attachment(runtime.decoder, memory, system)).applied():
            yield attachment


def _files_of(model: Any) -> ModelFiles:
    """The model's files. A model that has none is saved to a temporary folder, since a fingerprint needs files."""
    if model.name_or_path and (files := find_on_disk(str(model.name_or_path))):
        return files
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return ModelFiles("", Path(), ModelIdentity(type(model).__name__, fingerprint_weights(Path(folder))))


def _unfrozen_decoder(model: Any, tokenizer: Any, identity: ModelIdentity) -> Decoder:
    """Wrap the user's model in a `Decoder`, and undo the freezing and the eval mode that this sets."""
    training = [module for module in model.modules() if module.training]
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    try:
        return Decoder(model, tokenizer, identity)
    finally:
        for module in training:
            module.training = True
        for parameter in trainable:
            parameter.requires_grad_(True)


def _first_given(values: Sequence[Any]) -> Any:
    return next((value for value in values if value is not None), None)
