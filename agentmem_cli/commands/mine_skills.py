"""agentmem mine-skills"""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from agentmem_cli.building import answer_check
from agentmem_cli.console import Reporter, emit, emit_json, emit_table
from agentmem_cli.options import Common, flag, with_groups
from agentmem_compilers.jobs.build import Staleness
from agentmem_compilers.jobs.flags import valid_text
from agentmem_compilers.jobs.make import MakeOptions, make_target
from agentmem_compilers.models.generator import Decoding
from agentmem_compilers.team.settings import TeamOptions
from agentmem_compilers.workflows.mining.settings import MineSettings
from agentmem_stores.sources.questions import SCORED_QUESTION
from agentmem_stores.staleness import stale_reason

if TYPE_CHECKING:
    from agentmem_compilers.workflows.mining.mine import MineResult
from agentmem_stores.sources.records import unscoped

EXAMPLE = (
    "agentmem mine-skills tasks.jsonl --out mined\n"
    "agentmem mine-skills tasks.jsonl --out mined --writer big-model --base-url http://localhost:8000/v1"
)
USUAL = ("--out", "--single", "--attempts", "--writer", "--model")


@with_groups
def command(
    *,
    tasks: Annotated[Path, Argument(help="Question records with `answers`, `pattern` or `forbid`.")],
    out: Annotated[Path, flag("--out", "The folder for the skills that helped.")],
    attempts: Annotated[int, flag("--attempts", "Attempts at each task.")] = MineSettings.attempts,
    candidates: Annotated[int, flag("--candidates", "Most drafts to try.")] = MineSettings.candidates,
    share: Annotated[float, flag("--held-out-share", "Of the tasks, to try drafts on.")] = MineSettings.held_out_share,
    alpha: Annotated[float, flag("--alpha", "Accepted chance of keeping a useless skill.")] = MineSettings.alpha,
    writer: Annotated[str | None, flag("--writer", "Model that writes the skills; at --base-url if given.")] = None,
    single: Annotated[bool, flag("--single", "Attempt the tasks with one agent, not a team.")] = False,
    system: Annotated[str, flag("--system", "System instruction.")] = MineSettings.system,
    max_new_tokens: Annotated[int, flag("--max-new-tokens", "Longest attempt.")] = Decoding.max_new_tokens,
    temperature: Annotated[float, flag("--temperature", "Of the attempts.")] = MineSettings.decoding.temperature,
    batch_size: Annotated[int, flag("--batch-size", "Tasks at once; lower it if memory runs out.")] = 16,
    teaming: TeamOptions,
    build: MakeOptions,
    common: Common,
) -> None:
    """Write skills from solved and failed attempts, and keep those that help on held-out tasks."""
    from agentmem_compilers.workflows.mining.mine import current_result, mine_skills

    with Reporter(common.quiet) as reporter, make_target(build, out, common.config) as read:
        settings = MineSettings(
            out=out,
            attempts=attempts,
            candidates=candidates,
            held_out_share=share,
            alpha=alpha,
            system=valid_text(system, "--system"),
            decoding=Decoding(max_new_tokens, temperature, common.seed, batch_size),
            team=None if single else replace(teaming, team=teaming.team or "latent").team_settings(common.encoding),
            writer=replace(common, model=writer).models if writer else None,
            models=(replace(common, base_url=None) if writer else common).models,
            force=build.force,
        )
        records = common.read(tasks, unscoped(SCORED_QUESTION, "a skill"), reporter)
        read += filter(Path.is_file, (tasks, *teaming.roles_files))
        items = records.items
        if build.check:
            current = current_result(items, settings)
            fields = vars(current) | {"skipped": records.skipped} if current else {}
            answer_check(out, Staleness(not current and stale_reason(out), fields), common, reporter)
            return
        result = mine_skills(items, settings, reporter)
        if common.json:
            emit_json(vars(result) | {"skipped": records.skipped})
        else:
            _show(result, out)


def _show(result: "MineResult", out: Path) -> None:
    if result.skills:
        columns = ("name", "before", "after", "fixed", "broken", "tasks")
        rows = [(*(skill[name] for name in columns), f"{skill['p']:.2g}", skill["path"]) for skill in result.skills]
        emit_table(("skill", *columns[1:], "p", "path"), rows)
    elif result.pairs:
        emit(f"none helped: {len(result.rejected)} draft(s) were rejected; {out / 'mining.json'} says why")
    else:
        emit(f"none helped: no task was both solved and failed ({result.solved} of {result.tasks} solved)")
