"""agentmem romem write, and agentmem romem read"""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from agentmem_cli.console import Reporter, emit, emit_json
from agentmem_cli.options import Common
from agentmem_compilers.jobs.flags import Flag, valid_text
from agentmem_compilers.jobs.options import ViewOptions
from agentmem_compilers.progress import Note, report_skipped
from agentmem_compilers.romem.options import SHORTLIST
from agentmem_stores.errors import InputError
from agentmem_stores.sources.kinds import POOL_MODEL, STEP, AgentStep, PoolModel, with_owner
from agentmem_stores.sources.owners import owner_name, stored_scope, without_blank_owners
from agentmem_stores.sources.records import read_records
from agentmem_stores.sources.text import STDIN, read_text

if TYPE_CHECKING:
    from agentmem_compilers.romem.shared_memory import SharedMemory

EXAMPLE = (
    'agentmem romem write operators.safetensors bank --as big-model --observation - --action "In Turin" < page.txt\n'
    'agentmem romem read operators.safetensors bank --as small-model "Where was it founded?"'
)
USUAL = ("--as", "--question", "--observation", "--action")


@dataclass(frozen=True, kw_only=True)
class UseBank(ViewOptions, Common):
    verb: Annotated[
        Literal["write", "read"], Flag("Add steps to the bank, or print a reader's context.", is_argument=True)
    ]
    operators: Annotated[Path, Flag("The file from train-romem.", is_argument=True)]
    bank: Annotated[Path, Flag("The bank's folder.", is_argument=True)]
    text: Annotated[
        str | None, Flag("To write, the observation; to read, the question. - is stdin.", is_argument=True)
    ] = None
    as_: Annotated[str | None, Flag("The model that writes or reads.", "MODEL")] = None
    description: Annotated[str | None, Flag("The profile of a new model.")] = None
    pool: Annotated[Path | None, Flag("A pool file with the profiles of new models.")] = None
    input: Annotated[Path | None, Flag("Step records to write.")] = None
    top: Annotated[int, Flag("Most entries to read.", short="-k")] = SHORTLIST
    question: Annotated[str | None, Flag("What the step was to find out, or what to read for.")] = None
    observation: Annotated[str | None, Flag("What the model saw; - is stdin.")] = None
    action: Annotated[str | None, Flag("What the model did or answered; - is stdin.")] = None


def command(*, job: UseBank) -> None:
    from agentmem_compilers.models.hub import find_artifact
    from agentmem_compilers.romem.shared_memory import open_shared_memory

    texts = _texts(job)
    with Reporter(job.quiet) as reporter:
        members = _members(job, reporter)
        with open_shared_memory(
            find_artifact(job.operators, reporter), job.bank, members, job.models, reporter
        ) as memory:
            if job.verb == "write":
                _write(memory, _steps(job, texts, reporter), job, reporter)
            else:
                _read(memory, "\n".join(texts.values()), job, reporter)


def _texts(job: UseBank) -> dict[str, str]:
    """The texts that were given and are not blank, by their option's name."""
    names = ("text", "question", "observation", "action")
    given = {name: value for name in names if (value := getattr(job, name)) is not None}
    if [*given.values(), str(job.input), str(job.pool)].count("-") > 1:
        raise InputError("only one input can be - (stdin)")
    texts = {
        name: read_text(STDIN, job.encoding) if value == "-" else valid_text(value, name)
        for name, value in given.items()
    }
    return {name: value.strip() for name, value in texts.items() if value.strip()}


def _members(job: UseBank, reporter: Reporter) -> list[PoolModel]:
    """The models of --pool, and the one that --description describes."""
    members = {model.id: model for model in (job.read(job.pool, POOL_MODEL, reporter).items if job.pool else ())}
    if (id := valid_text(job.as_ or "", "--as")) and job.description:
        listed = members.get(id) or PoolModel(id, None, None, {})
        members[id] = replace(listed, description=valid_text(job.description, "--description"))
    return list(members.values())


def _steps(job: UseBank, texts: dict[str, str], reporter: Reporter) -> list[AgentStep]:
    scope = None if job.scope is None else owner_name(job.view.scope)
    if bool(job.input) == bool(texts.keys() - {"question"}) or {"text", "observation"} <= texts.keys():
        raise InputError("romem write needs either an observation, an --action or both; or else --input FILE")
    if job.input:
        kind = with_owner(STEP, scope, user_is_author=True)
        steps = read_records(job.input, kind, encoding=job.encoding, skip_bad=job.skip_bad)
        steps = without_blank_owners(steps, lambda step: step.scope, skip_bad=job.skip_bad)
        report_skipped(steps, reporter)
        return steps.items
    observation = texts.get("observation", texts.get("text", ""))
    return [AgentStep(observation, texts.get("action", ""), texts.get("question", ""), None, scope, {})]


def _write(memory: "SharedMemory", steps: list[AgentStep], job: UseBank, reporter: Reporter) -> None:
    from agentmem_stores.bank import Entry

    entries = []
    for step in steps:
        if not (writer := step.writer or job.as_):
            raise InputError("romem write needs --as MODEL, or a `writer` in each record")
        scope = stored_scope(step.scope) or ""
        entries.append(Entry(writer, step.question, step.observation, step.action, scope=scope))
    for id, entry in memory.write(entries).items():
        _warn_of_invented(entry.invented, f"the note {id}", reporter)
        if job.json:
            emit_json({"id": id, "text": entry.note, "writer": entry.writer, "invented": entry.invented})
        else:
            emit(entry.note)


def _read(memory: "SharedMemory", question: str, job: UseBank, reporter: Reporter) -> None:
    if not job.as_ or not question or job.input:
        raise InputError("romem read needs --as MODEL and one question")
    read = memory.read(job.as_, question, job.view, job.top)
    if read.total > len(read.entries):
        reporter(Note(f"read the {len(read.entries)} of {read.total:,} entries that fit best"))
    _warn_of_invented(read.invented, "the context", reporter)
    if job.json:
        emit_json(vars(read) | {"entries": [{"id": id, **asdict(entry)} for id, entry in read.entries.items()]})
    else:
        emit(read.text)


def _warn_of_invented(invented: tuple[str, ...], where: str, reporter: Reporter) -> None:
    if invented:
        reporter(Note(f"{where} has names or numbers that are in no raw step: {', '.join(invented)}", warning=True))
