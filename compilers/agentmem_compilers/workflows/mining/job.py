"""`mine-skills`: planning it, running it, and what it prints."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from agentmem_compilers.jobs.build import Build, BuildContext, Table
from agentmem_compilers.workflows.mining.options import RECORD, MinedSkills, MineOptions

if TYPE_CHECKING:
    from agentmem_compilers.workflows.mining.build import MiningPlan


class MineSkills(MineOptions, Build["MiningPlan", MinedSkills]):
    example = (
        "agentmem mine-skills tasks.jsonl --out mined\n"
        "agentmem mine-skills tasks.jsonl --out mined --writer big-model --base-url http://localhost:8000/v1"
    )
    usual_flags = ("--out", "--single", "--attempts", "--writer", "--model")

    def plan(self, context: BuildContext) -> "MiningPlan":
        from agentmem_compilers.workflows.mining.build import plan_mining

        return plan_mining(self, context)

    def run(self, plan: "MiningPlan", context: BuildContext) -> MinedSkills:
        return plan.mine(context.progress)

    def summary(self, result: MinedSkills) -> Iterator[str | Table]:
        if result.skills:
            counts = ("before", "after", "fixed", "broken", "tasks")
            rows = [
                (skill["name"], *(skill[name] for name in counts), f"{skill['p']:.2g}", skill["path"])
                for skill in result.skills
            ]
            yield Table(("skill", *counts, "p", "path"), rows)
        elif result.pairs:
            yield f"none helped: {len(result.rejected)} draft(s) were rejected; {self.target / RECORD} says why"
        else:
            solved = f"{result.solved} of {result.tasks} solved"
            yield f"none helped: no failed attempt could be compared with a solved one or an answer ({solved})"
