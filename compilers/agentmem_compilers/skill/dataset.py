"""A skill's dataset: its prompts with the teacher's replies, split into training and held-out examples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from agentmem_compilers.models.device import free_bytes
from agentmem_compilers.models.generator import Decoding
from agentmem_compilers.models.llm.decoder import Decoder
from agentmem_compilers.models.request import Contribution, combine
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.progress import silent
from agentmem_compilers.skill.job import Job
from agentmem_compilers.skill.keys import KeySpace
from agentmem_compilers.skill.lookup import Lookup, skill_text
from agentmem_compilers.skill.outline import Outline, outline_of
from agentmem_compilers.skill.prompts import prompts_for, requests_for
from agentmem_compilers.skill.quality import reproducible_values
from agentmem_compilers.skill.settings import MIN_PROMPTS, Recipe
from agentmem_compilers.skill.statements import Statement, statements_of, statements_to_keep, text_of_statements
from agentmem_compilers.skill.student import Example, prepare_examples
from agentmem_compilers.skill.teacher import run_teacher
from agentmem_compilers.skill.values import LEARNABLE_REPLIES, ExactValue, exact_values
from agentmem_stores.sources.questions import Question

_CACHED_TOKENS_PER_TRAINED_ROW = 6_000
_HELD_OUT_SHARE, _SHARE_OF_FREE = 0.15, 0.5


@dataclass(frozen=True)
class SkillDataset:
    """The examples that one skill is trained and measured on.

    `followed_share` is how often the teacher's replies passed their prompts' checks, if the prompts have any. For a
    hybrid skill, only the core of the `outline` is distilled, and teacher and student both get the passages.
    `reproducible` lists the exact values that the teacher can reproduce. `kept_statements` are in the student's prompt
    from the start, each with the reason.
    """

    job: Job
    examples: list[Example]
    training: list[Example]
    held_out: list[Example]
    followed_share: float | None
    topical_prompts: list[str]
    decoding: Decoding
    outline: Outline | None = None
    questions: Sequence[Question] = ()
    reproducible: Sequence[ExactValue] = ()
    kept_statements: Mapping[Statement, str] = field(default_factory=dict)

    @property
    def text(self) -> str:
        return self.outline.text() if self.outline else self.job.source.body


def prepare_dataset(
    runtime: Runtime, job: Job, first_layer: int, recipe: Recipe, keys: KeySpace | None = None
) -> SkillDataset:
    """Run the teacher and split its replies. Without `keys` to look passages up by, the whole skill is distilled."""
    decoder, progress, body, outline = runtime.decoder, runtime.progress, job.source.body, None
    prompts = prompts_for(job.source, job.prompts, runtime.writer, recipe, progress)
    questions = prompts.questions
    requests = requests_for(questions)
    if keys and job.is_hybrid:
        outline = outline_of(job.source)
        body, lookup = outline.text(), Lookup(skill_text(keys, outline.passages), keys)
        found = zip(requests, lookup.find(questions), strict=True)
        requests = [combine(request, [Contribution(context=lookup.context(rows))]) for request, rows in found]
    # Every row holds the skill's keys and values, so a long skill gets smaller batches.
    longest = max(len(decoder.chat.encode(body, request.turns)) for request in requests)
    max_rows = cached_token_budget(decoder, recipe) // (longest + recipe.reply_tokens)
    decoding = Decoding(recipe.reply_tokens, batch_size=max(1, min(recipe.decoded_rows, max_rows)))
    teacher_outputs = run_teacher(decoder, body, requests, decoding, f"{job.name}: replies with the text", progress)
    replies = [decoder.text(output.reply) for output in teacher_outputs]
    followed = [question.is_followed_by(reply) for question, reply in zip(questions, replies, strict=True)]
    checked = [ok for question, ok in zip(questions, followed, strict=True) if question.pattern or question.forbid]
    # A reply that breaks its prompt's own pattern would teach the skill's misses.
    usable = [row for row, ok in enumerate(followed) if ok or sum(followed) < MIN_PROMPTS]
    held = hold_out([replies[row] for row in usable], exact_values(body), job.settings.held_out_prompts)
    reproducible, kept, batch_size = list[ExactValue](), dict[Statement, str](), 2 * recipe.batch_size
    if keys and job.settings.form != "compiled":
        reproducible = reproducible_values(decoder, body, replies, batch_size)
    if keys and not outline:  # a memory cannot learn a value that occurs in very few replies
        rare = [value for value in reproducible if sum(value.is_in(replies[row]) for row in usable) < LEARNABLE_REPLIES]
        # A code block, such as a tool's schema, stays text too: replies that use one of its names do not test the rest.
        in_code = [
            value for value in reproducible if any(s.is_code and value.is_in(s.text) for s in statements_of(body))
        ]
        kept = statements_to_keep(body, job.source.pinned, list(dict.fromkeys([*rare, *in_code])))
    label, text = f"{job.name}: scores without it", Contribution(text_of_statements(body, kept))
    student_inputs = (
        [output.with_request(combine(output.request, [text])) for output in teacher_outputs]
        if kept
        else teacher_outputs
    )
    examples = prepare_examples(decoder, first_layer, student_inputs, batch_size, label, progress)
    if kept:  # fidelity covers the memory and the kept text together, so its baseline is the bare model
        rows = [row for index, row in enumerate(usable) if index in held]
        for row, bare in zip(
            rows,
            prepare_examples(decoder, first_layer, [teacher_outputs[r] for r in rows], batch_size, label, silent),
            strict=True,
        ):
            examples[row] = replace(examples[row], base_logprobs=bare.base_logprobs)
    return SkillDataset(
        job,
        examples,
        training=[examples[row] for index, row in enumerate(usable) if index not in held],
        held_out=[examples[row] for index, row in enumerate(usable) if index in held],
        followed_share=sum(checked) / len(checked) if checked else None,
        topical_prompts=prompts.topical,
        decoding=decoding,
        outline=outline,
        questions=questions,
        reproducible=reproducible,
        kept_statements=kept,
    )


def cached_token_budget(decoder: Decoder, recipe: Recipe) -> int:
    """Return how many tokens the KV cache of one batch of the teacher may hold.

    On a GPU the limit is rounded down to a power of two, so that slightly less free memory changes no batch.
    """
    wanted = _CACHED_TOKENS_PER_TRAINED_ROW * recipe.batch_size
    if (free := free_bytes(decoder.device)) is None:
        return wanted
    return min(wanted, 1 << max(0, int(_SHARE_OF_FREE * free / decoder.token_bytes).bit_length() - 1))


def hold_out(replies: Sequence[str], values: Sequence[ExactValue], wanted: int | None = None) -> set[int]:
    """Choose the rows of the shuffled replies to hold out. Each exact value gets a share, so that it is tested."""
    count = min(wanted, len(replies) - 1) if wanted else max(1, round(_HELD_OUT_SHARE * len(replies)))
    held = set[int]()
    for value in values:
        rows_with_value = [row for row, reply in enumerate(replies) if value.is_in(reply)]
        if len(rows_with_value) > 2 and len(held) < count:
            held.update(rows_with_value[: max(1, int(_HELD_OUT_SHARE * len(rows_with_value)))])
    rest = [row for row in range(len(replies)) if row not in held]
    return held | set(rest[: max(0, count - len(held))])
