"""The part of a build that needs the model: from a plan to the bytes of its files."""

from dataclasses import replace
from typing import Any

from agentmem_compilers.models.device import choose_device
from agentmem_compilers.models.loading import load_chat
from agentmem_compilers.models.request import Request, with_text
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.skill.clearing import with_stand_ins
from agentmem_compilers.skill.compiler import SkillCompiler
from agentmem_compilers.skill.imitation.compiler import AgentCompiler
from agentmem_compilers.skill.imitation.writing import ExampleWriter
from agentmem_compilers.skill.job import Job
from agentmem_compilers.skill.keys import KeySpace
from agentmem_compilers.skill.outline import outline_of
from agentmem_compilers.skill.output import BuildOutput
from agentmem_compilers.skill.plan import Plan, joint_hash
from agentmem_compilers.skill.prompts import other_systems
from agentmem_compilers.skill.reader import load_reader, random_reader, reader_layers
from agentmem_compilers.skill.settings import CompileSettings
from agentmem_compilers.skill.trained import TrainedSkill
from agentmem_stores.artifact import Array, Artifact, decode_artifact
from agentmem_stores.errors import InputError
from agentmem_stores.skill_file import encode_reader, encode_skill, reader_id, skill_of
from agentmem_stores.skill_library import READER, SkillLibrary, skill_path, source_hash, text_path
from agentmem_stores.skill_text import encode_text
from agentmem_stores.sources.messages import Message
from agentmem_stores.tools.dialogues import Dialogue

_WRITTEN_PROMPT_TOKENS = 48


def produce(plan: Plan, runtime: Runtime) -> BuildOutput:
    settings, output = plan.settings, BuildOutput()
    roles = ("model", "encoder") if plan.uses_encoder else ("model",)
    output.locations = {role: runtime.files(role).location_from(settings.out) for role in roles}
    dialogues = _dialogues(plan.stale, settings, runtime)
    decoder, keys = runtime.decoder, KeySpace(runtime, plan.uses_encoder)
    keys.load()

    def reader_file(tensors: dict[str, Array], trained_on: str | None) -> Artifact:
        identities = {role: runtime.files(role).identity for role in roles}
        output.files[READER] = encode_reader(tensors, identities, trained_on)
        return decode_artifact(output.files[READER], settings.out / READER)

    artifact = plan.library.reader
    if plan.new_reader or artifact is None:
        artifact = reader_file(random_reader(decoder.width, reader_layers(len(decoder.layers))), None)
    reader = load_reader(artifact, decoder)
    recipe = settings.recipe(decoder.device.type == "cuda")
    compiler = SkillCompiler(runtime, reader, reader_id(artifact), recipe, keys)
    distilled = [job for job in plan.stale if not job.is_imitated]
    if settings.train_reader:
        trained = compiler.compile(sorted(distilled, key=lambda job: job.name), train_reader=True)
        artifact = reader_file(reader.export(), joint_hash(plan.stale))
    else:
        trained = [skill for job in distilled for skill in compiler.compile([job])]
    for job in (job for job in plan.stale if job.is_imitated):
        trained.append(AgentCompiler(runtime, reader, reader_id(artifact), keys, job, dialogues[job.name]).compile())
    output.reader = artifact
    for skill in trained:
        _add_skill(output, skill, keys, artifact, plan)
    return output


def retrained(job: Job, library: SkillLibrary, runtime: Runtime) -> TrainedSkill:
    """Train one of a library's skills again with the job's settings. Nothing is written."""
    assert library.reader
    job = with_stand_ins(job, runtime)
    dialogues, decoder = _dialogues([job], job.settings, runtime), runtime.decoder
    reader, keys = load_reader(library.reader, decoder), KeySpace(runtime, library.identity("encoder") is not None)
    if job.is_imitated:
        return AgentCompiler(runtime, reader, reader.id, keys, job, dialogues[job.name]).compile()
    recipe = job.settings.recipe(decoder.device.type == "cuda")
    return SkillCompiler(runtime, reader, reader.id, recipe, keys).compile([job])[0]


def _dialogues(jobs: list[Job], settings: CompileSettings, runtime: Runtime) -> dict[str, list[Dialogue]]:
    """Return each agent's given and generated examples. A separate teacher is unloaded before the student loads."""
    recipe = settings.agent_recipe(choose_device(settings.models.device).type == "cuda")
    teacher = (
        replace(settings.models, model=settings.teacher, base_url=settings.teacher_url)
        if settings.teacher
        else runtime.settings
    )
    with Runtime(teacher, runtime.progress) as teacher_runtime:

        def written(job: Job) -> list[Dialogue]:
            if job.examples and not job.prompts:
                return []
            generator = (teacher_runtime if settings.teacher else runtime).writer
            return ExampleWriter(generator, job, recipe, not settings.teacher, runtime.progress).write()

        return {job.name: [*job.examples, *written(job)] for job in jobs if job.is_imitated}


def _add_skill(output: BuildOutput, trained: TrainedSkill, keys: KeySpace, reader: Artifact, plan: Plan) -> None:
    job, path = trained.job, skill_path(trained.job.name)
    report: dict[str, Any] = trained.report | {"values_guarded": job.settings.form != "compiled"}
    key, threshold = keys.key(job.source, trained.topical_prompts)
    text_checksum = None
    if trained.text:
        output.files[text_path(job.name)] = data = encode_text(job.name, trained.text)
        text_checksum = decode_artifact(data, plan.settings.out / text_path(job.name)).checksum
    output.files[path] = encode_skill(
        job.name,
        trained.memory,
        key,
        reader,
        threshold=threshold,
        fidelity=report.pop("fidelity"),
        source_hash=source_hash(job.files),
        inputs_hash=job.inputs_hash,
        text_checksum=text_checksum,
        prompt=job.source.body,
        is_agent=job.source.is_default,
        has_tools=bool(job.tools),
        lora=trained.lora,
        max_bytes=job.settings.max_bytes,
    )
    output.skills[job.name] = skill_of(decode_artifact(output.files[path], plan.settings.out / path))
    output.reports[job.name] = report
    output.checkpoints.update(trained.checkpoints)


def check_lengths(plan: Plan, runtime: Runtime) -> None:
    """Refuse a skill or a prompt that cannot fit, from the tokenizer alone."""
    files = runtime.files("model")
    chat, context = load_chat(files, runtime.settings)
    longest_system = max(other_systems(), key=len)
    for job in (job for job in plan.stale if not job.is_imitated):  # an agent's student never reads its prompt
        text = outline_of(job.source).text() if job.is_hybrid else job.source.body
        system = with_text(longest_system, text)
        if (needed := len(chat.encode(system, [Message("user", "?")])) + _WRITTEN_PROMPT_TOKENS) >= context:
            raise InputError(
                f"{job.source.path}: the skill and a question need {needed:,} tokens, but the context of "
                f"{files.identity.name} holds {context:,}; shorten or split the skill"
            )
        for question in job.prompts:
            request = Request.of(question.messages, longest_system)
            if (needed := len(chat.encode(with_text(request.system, text), request.turns))) >= context:
                raise InputError(
                    f"prompt {question.id} and the skill {job.name} need {needed:,} tokens, but the context of "
                    f"{files.identity.name} holds {context:,}; shorten or remove the prompt"
                )
