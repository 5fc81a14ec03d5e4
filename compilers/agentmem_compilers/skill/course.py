"""What one skill is trained and measured on: its prompts, answered with the skill as text, and split in two."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from agentmem_compilers.models.decoder import Decoder
from agentmem_compilers.models.device import free_bytes
from agentmem_compilers.models.memory import Contribution, combine
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.writer import Decoding
from agentmem_compilers.progress import silent
from agentmem_compilers.skill.job import Job
from agentmem_compilers.skill.keys import KeySpace
from agentmem_compilers.skill.lookup import Lookup, skill_text
from agentmem_compilers.skill.outline import Outline, outline_of
from agentmem_compilers.skill.prompts import prompts_for, requests_for
from agentmem_compilers.skill.quality import givable_values
from agentmem_compilers.skill.settings import MIN_PROMPTS, Recipe
from agentmem_compilers.skill.statements import Statement, statements_of, statements_to_keep, text_of_statements
from agentmem_compilers.skill.student import Example, prepare_examples
from agentmem_compilers.skill.teacher import teach
from agentmem_compilers.skill.values import LEARNABLE_REPLIES, ExactValue, exact_values
from agentmem_stores.sources.questions import Question

_CACHED_TOKENS_PER_TRAINED_ROW = 6_000
_HELD_OUT_SHARE, _SHARE_OF_FREE = 0.15, 0.5


@dataclass(frozen=True)
class Course:
    """`followed_share` is how often the text skill passed its prompts' own checks, if they have any.

    Of a hybrid skill, only the `outline`'s standing text is taught. Teacher and student both get the passages.
    `givable` are the exact values that the text gives, and `kept` the statements that the student has from the start.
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
    givable: Sequence[ExactValue] = ()
    kept: Mapping[Statement, str] = field(default_factory=dict)

    @property
    def text(self) -> str:
        return self.outline.text() if self.outline else self.job.source.body


def prepare_course(
    runtime: Runtime, job: Job, first_layer: int, recipe: Recipe, keys: KeySpace | None = None
) -> Course:
    """Without `keys` to look passages up by, the whole skill is taught."""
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
    fitting = cached_token_budget(decoder, recipe) // (longest + recipe.reply_tokens)
    decoding = Decoding(recipe.reply_tokens, batch_size=max(1, min(recipe.decoded_rows, fitting)))
    lessons = teach(decoder, body, requests, decoding, f"{job.name}: replies with the text", progress)
    replies = [decoder.text(lesson.reply) for lesson in lessons]
    followed = [question.is_followed_by(reply) for question, reply in zip(questions, replies, strict=True)]
    checked = [ok for question, ok in zip(questions, followed, strict=True) if question.pattern or question.forbid]
    # A reply that breaks its prompt's own pattern would teach the skill's misses.
    usable = [row for row, ok in enumerate(followed) if ok or sum(followed) < MIN_PROMPTS]
    held = hold_out([replies[row] for row in usable], exact_values(body), job.settings.held_out_prompts)
    givable, kept, size = list[ExactValue](), dict[Statement, str](), 2 * recipe.batch_size
    if keys and job.settings.form != "compiled":
        givable = givable_values(decoder, body, replies, size)
    if keys and not outline:  # no memory learns a value that hardly a reply holds
        rare = [value for value in givable if sum(value.is_in(replies[row]) for row in usable) < LEARNABLE_REPLIES]
        # Nor do a few replies show that it holds a block of code, such as a tool's schema, of which they use one name.
        in_code = [value for value in givable if any(s.is_code and value.is_in(s.text) for s in statements_of(body))]
        kept = statements_to_keep(body, job.source.pinned, list(dict.fromkeys([*rare, *in_code])))
    label, text = f"{job.name}: scores without it", Contribution(text_of_statements(body, kept))
    beside = [lesson.beside(combine(lesson.request, [text])) for lesson in lessons] if kept else lessons
    examples = prepare_examples(decoder, first_layer, beside, size, label, progress)
    if kept:  # fidelity is that of memory and text together, and so is measured from the bare model
        rows = [row for index, row in enumerate(usable) if index in held]
        for row, bare in zip(
            rows, prepare_examples(decoder, first_layer, [lessons[r] for r in rows], size, label, silent), strict=True
        ):
            examples[row] = replace(examples[row], base_logprobs=bare.base_logprobs)
    return Course(
        job,
        examples,
        training=[examples[row] for index, row in enumerate(usable) if index not in held],
        held_out=[examples[row] for index, row in enumerate(usable) if index in held],
        followed_share=sum(checked) / len(checked) if checked else None,
        topical_prompts=prompts.topical,
        decoding=decoding,
        outline=outline,
        questions=questions,
        givable=givable,
        kept=kept,
    )


def cached_token_budget(decoder: Decoder, recipe: Recipe) -> int:
    """A card's share is rounded down to a power of two, so that a little less free memory changes no batch."""
    wanted = _CACHED_TOKENS_PER_TRAINED_ROW * recipe.batch_size
    if (free := free_bytes(decoder.device)) is None:
        return wanted
    return min(wanted, 1 << max(0, int(_SHARE_OF_FREE * free / decoder.token_bytes).bit_length() - 1))


def hold_out(replies: Sequence[str], values: Sequence[ExactValue], wanted: int | None = None) -> set[int]:
    """Which of some shuffled replies to keep from training. Each exact value gets its share, so that it is tested."""
    count = min(wanted, len(replies) - 1) if wanted else max(1, round(_HELD_OUT_SHARE * len(replies)))
    held = set[int]()
    for value in values:
        giving = [row for row, reply in enumerate(replies) if value.is_in(reply)]
        if len(giving) > 2 and len(held) < count:
            held.update(giving[: max(1, int(_HELD_OUT_SHARE * len(giving)))])
    rest = [row for row in range(len(replies)) if row not in held]
    return held | set(rest[: max(0, count - len(held))])
