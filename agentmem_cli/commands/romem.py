"""agentmem romem write, and agentmem romem read"""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from agentmem_cli.console import Reporter, emit, emit_json
from agentmem_cli.options import Common, flag, with_groups
from agentmem_compilers.jobs.flags import Flag, valid_text
from agentmem_compilers.jobs.options import ViewOptions
from agentmem_compilers.models.hub import find_artifact
from agentmem_compilers.progress import Note, report_skipped
from agentmem_compilers.romem.settings import SHORTLIST
from agentmem_stores.errors import InputError
from agentmem_stores.sources.kinds import POOL_MODEL, STEP, AgentStep, PoolModel, with_owner
from agentmem_stores.sources.owners import owner_name, stored_scope, without_blank_owners
from agentmem_stores.sources.records import read_records
from agentmem_stores.sources.text import STDIN, read_text

if TYPE_CHECKING:
    from agentmem_compilers.romem.memory import SharedMemory

EXAMPLE = (
    'agentmem romem write operators.safetensors bank --as big-model --observation - --action "In Turin" < page.txt\n'
    'agentmem romem read operators.safetensors bank --as small-model "Where was it founded?"'
)
USUAL = ("--as", "--question", "--observation", "--action")


@dataclass(frozen=True)
class StepTexts:
    question: Annotated[str | None, Flag("What the step was to find out, or what to read for.")] = None
    observation: Annotated[str | None, Flag("What the model saw; - is stdin.")] = None
    action: Annotated[str | None, Flag("What the model did or answered; - is stdin.")] = None


@with_groups
def command(
    *,
    verb: Annotated[Literal["write", "read"], Argument(help="Add steps to the bank, or print a reader's context.")],
    operators: Annotated[Path, Argument(help="The file from train-romem.")],
    bank: Annotated[Path, Argument(help="The bank's folder.")],
    text: Annotated[str | None, Argument(help="To write, the observation; to read, the question. - is stdin.")] = None,
    model_id: Annotated[str | None, flag("--as", "The model that writes or reads.", "MODEL")] = None,
    description: Annotated[str | None, flag("--description", "The profile of a new model.")] = None,
    pool: Annotated[Path | None, flag("--pool", "A pool file with the profiles of new models.")] = None,
    input: Annotated[Path | None, flag("--input", "Step records to write.")] = None,
    k: Annotated[int, Option("--top", "-k", help="Most entries to read.")] = SHORTLIST,
    step: StepTexts,
    viewing: ViewOptions,
    common: Common,
) -> None:
    """Write a model's step to a bank, or read the bank for another model."""
    from agentmem_compilers.romem.memory import open_memory

    given = {name: value for name, value in {"text": text, **vars(step)}.items() if value is not None}
    if [*given.values(), str(input), str(pool)].count("-") > 1:
        raise InputError("only one input can be - (stdin)")
    texts = {
        name: read_text(STDIN, common.encoding) if value == "-" else valid_text(value, name)
        for name, value in given.items()
    }
    texts = {name: value.strip() for name, value in texts.items() if value.strip()}
    model_id = model_id and valid_text(model_id, "--as")
    with Reporter(common.quiet) as reporter:
        models = {model.id: model for model in (common.read(pool, POOL_MODEL, reporter).items if pool else ())}
        if description and model_id:
            listed = models.get(model_id) or PoolModel(model_id, None, None, {})
            models[model_id] = replace(listed, description=valid_text(description, "--description"))
        with open_memory(
            find_artifact(operators, reporter), bank, [*models.values()], common.models, reporter
        ) as memory:
            if verb == "write":
                scope = None if viewing.scope is None else owner_name(viewing.view.scope)
                _write(memory, _steps(texts, input, scope, common, reporter), model_id, common, reporter)
                return
            if not model_id or not texts or input:
                raise InputError("romem read needs --as MODEL and one question")
            question = "\n".join(texts.values())
            recalled = memory.read(model_id, question, viewing.view, k)
        if recalled.total > len(recalled.entries):
            reporter(Note(f"read the {len(recalled.entries)} of {recalled.total:,} entries that fit best"))
        _warn_of_invented(recalled.invented, "the context", reporter)
        entries = [{"id": id, **asdict(entry)} for id, entry in recalled.entries.items()]
        if common.json:
            emit_json(vars(recalled) | {"entries": entries})
        else:
            emit(recalled.text)


def _steps(
    texts: dict[str, str], input: Path | None, scope: str | None, common: Common, reporter: Reporter
) -> list[AgentStep]:
    if bool(input) == bool(texts.keys() - {"question"}) or {"text", "observation"} <= texts.keys():
        raise InputError("romem write needs either an observation, an --action or both; or else --input FILE")
    if input:
        kind = with_owner(STEP, scope, user_is_author=True)
        read = read_records(input, kind, encoding=common.encoding, skip_bad=common.skip_bad)
        report_skipped(read := without_blank_owners(read, lambda step: step.scope, skip_bad=common.skip_bad), reporter)
        return read.items
    observation = texts.get("observation", texts.get("text", ""))
    return [AgentStep(observation, texts.get("action", ""), texts.get("question", ""), None, scope, {})]


def _write(
    memory: "SharedMemory",
    steps: list[AgentStep],
    model_id: str | None,
    common: Common,
    reporter: Reporter,
) -> None:
    from agentmem_stores.bank import Entry

    if not model_id and not all(step.writer for step in steps):
        raise InputError("romem write needs --as MODEL, or a `writer` in each record")
    scopes = [stored_scope(step.scope) or "" for step in steps]
    written = memory.write(
        [
            Entry(step.writer or model_id or "", step.question, step.observation, step.action, scope=scope)
            for step, scope in zip(steps, scopes, strict=True)
        ]
    )
    for id, entry in written.items():
        _warn_of_invented(entry.invented, f"the note {id}", reporter)
        emit_json(
            {"id": id, "text": entry.note, "writer": entry.writer, "invented": entry.invented}
        ) if common.json else emit(entry.note)


def _warn_of_invented(invented: tuple[str, ...], where: str, reporter: Reporter) -> None:
    if invented:
        reporter(Note(f"{where} has names or numbers that are in no raw step: {', '.join(invented)}", warning=True))
