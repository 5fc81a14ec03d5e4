"""Is a reader that was trained on many skills better than the random one for new skills, and does its role input count?

A role skill asks another thing of each role. Its teacher gets only the role's own line, and the memory must hold all.
"""

from dataclasses import replace
from statistics import fmean

import torch

from agentmem_compilers.models.generator import Decoding
from agentmem_compilers.models.request import DEFAULT_SYSTEM, Request
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.settings import ModelSettings
from agentmem_compilers.models.training.loop import TrainingPlan
from agentmem_compilers.progress import silent
from agentmem_compilers.skill.job import CompileSkill
from agentmem_compilers.skill.model.reader import Reader, random_reader, reader_layers
from agentmem_compilers.skill.training.distillation import Distillation, fidelity, prepare_examples, score_in_batches
from agentmem_compilers.skill.training.fit import fit
from agentmem_compilers.skill.training.sizes import Size, SkillWeights
from agentmem_compilers.skill.training.students import SlotStudent
from agentmem_compilers.skill.training.teacher import run_teacher
from agentmem_stores.hashing import content_hash
from agentmem_stores.skill_file import SLOTS
from agentmem_stores.sources.questions import QUESTION
from agentmem_stores.sources.records import read_records
from benchmarks.harness import Bench, paired_difference

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
RECIPE = CompileSkill("skill", out="lib").text_recipe(on_gpu=False)
PROMPTS, HELD_OUT, REPLY_TOKENS, READER_STEPS = 48, 24, 20, 72
ROLES = ("You are the planner of a team.", "You are the critic of a team.", "You are the judge of a team.")
LINES = {
    "json": 'Reply with only a JSON object, such as {"answer": "Paris"}.',
    "list": 'Reply only with a list of short points. Start each line with "- ".',
    "french": "Réponds toujours en français.",
    "spanish": "Responde siempre en español.",
    "letter": 'Write your reply as a letter that starts with "Dear reader,".',
    "pirate": 'Talk like a pirate, and start with "Arr, matey!".',
    "sorry": 'Start by apologising, with "I am so sorry, but", and then answer.',
    "steps": 'Reply with numbered steps. Start with "Step 1:".',
    "doubt": 'Say that you are unsure. Start with "I may be wrong, but".',
    "poem": "Reply with a short rhyming poem.",
    "thanks": 'Start with "Thank you for asking!", and then answer.',
    "story": 'Reply with a tale that starts with "Once upon a time".',
    "xml": "Put your whole reply in tags, as in <answer>Paris</answer>.",
    "german": "Antworte immer auf Deutsch.",
    "news": 'Reply as a newsreader, and start with "Breaking news:".',
}
# A skill is one line for everyone, or a line for each of the roles.
PLAIN = ("json", "list", "french", "letter", "pirate", "poem")
TRAINED_ON = (*PLAIN, "steps doubt json", "list sorry spanish", "letter steps pirate", "sorry french list")
UNSEEN = ("xml", "german", "story", "thanks news xml", "story german thanks")


def turns_of(decoder, reader, skill, questions):
    outputs, lines = {}, skill.split()
    for number, line in enumerate(lines):
        system = ROLES[number] if len(lines) > 1 else DEFAULT_SYSTEM
        rows = range(number, len(questions), len(lines))
        requests = [Request.of(questions[row].messages, system) for row in rows]
        written = run_teacher(decoder, LINES[line], requests, Decoding(REPLY_TOKENS, batch_size=24), "", silent)
        outputs |= zip(rows, written, strict=True)
    return prepare_examples(decoder, reader.first_layer, [outputs[row] for row in sorted(outputs)], 12, "", silent)


def trained(decoder, reader, lessons, steps, name, *, with_reader=False):
    """A student for each list of turns."""
    starts = (SkillWeights.initial(decoder, Size(SLOTS), seed).memory for seed in range(len(lessons)))
    students = [SlotStudent(decoder, reader, memory) for memory in starts]
    pairs = [(one, Distillation(turns, RECIPE.batch_size, 0)) for one, turns in zip(students, lessons, strict=True)]
    plan = TrainingPlan(content_hash(decoder.cache_key, name, steps), name, steps)
    fit(pairs, plan, RECIPE.slot_rate, silent, reader if with_reader else None)
    return students


def without_role(turns):
    return [replace(turn, frozen=replace(turn.frozen, role=torch.zeros_like(turn.frozen.role))) for turn in turns]


def compiled_against(decoder, questions, name, layers, is_trained):
    """By condition and by unseen skill, the fidelity on each held-out prompt."""
    reader = Reader(random_reader(decoder.width, layers), decoder)
    if is_trained:
        lessons = [turns_of(decoder, reader, skill, questions[:PROMPTS]) for skill in TRAINED_ON]
        trained(decoder, reader, lessons, READER_STEPS, name, with_reader=True)
    results = {}
    for skill in UNSEEN:
        turns = turns_of(decoder, reader, skill, questions[PROMPTS:])
        conditions = {"half": (turns, RECIPE.steps // 2), "all": (turns, RECIPE.steps)}
        if " " in skill:
            conditions["no role"] = (without_role(turns), RECIPE.steps)
        for condition, (shown, steps) in conditions.items():
            (student,) = trained(decoder, reader, [shown[:PROMPTS]], steps, f"{name}, {skill}, {condition}")
            each = [fidelity(score_in_batches(student, [turn], 1)) for turn in shown[PROMPTS:]]
            results.setdefault(condition, {})[skill] = each
    return results


def tables(results):
    def joined(reader, condition, skills):
        return [score for skill in skills for score in results[reader][condition][skill]]

    skills, role_skills = (results["random"][condition] for condition in ("all", "no role"))
    today, rows = joined("random", "all", skills), []
    for reader in results:
        half, whole = (joined(reader, condition, skills) for condition in ("half", "all"))
        role = paired_difference(*(joined(reader, condition, role_skills) for condition in ("all", "no role")), 1)
        figures = (f"{100 * fmean(half):.0f}", paired_difference(half, today, 1), f"{100 * fmean(whole):.0f}")
        rows.append((reader, *figures, paired_difference(whole, today, 1), role))
    return [(("reader", "half the steps", "over the default", "all steps", "over the default", "role input"), rows)]


def main():
    bench = Bench("reader", MODEL)
    questions = read_records(bench.data / "prompts/nq_open.jsonl", QUESTION).items[: 2 * PROMPTS + HELD_OUT]
    with Runtime(ModelSettings(bench.model, dtype=bench.dtype), training=True) as runtime:
        decoder, depth = runtime.decoder, len(runtime.decoder.layers)
        papers = [depth // 4, depth // 2, 3 * depth // 4, depth - 1]
        for name, layers, is_trained in (
            ("random", reader_layers(depth), False),
            ("trained", reader_layers(depth), True),
            ("trained, from a quarter", papers, True),
        ):
            bench.measure(name, compiled_against, decoder, questions, name, layers, is_trained)
    bench.show(tables(bench.results))


if __name__ == "__main__":
    main()
