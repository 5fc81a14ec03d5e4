"""`build-memorilla`: planning it, running it, and what it prints."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from agentmem_compilers.jobs.build import Build, BuildContext, Table
from agentmem_compilers.memorilla.options import ModuleOptions, ModuleResult

if TYPE_CHECKING:
    from agentmem_compilers.memorilla.plan import ModulePlan


class BuildMemorilla(ModuleOptions, Build["ModulePlan", ModuleResult]):
    """Train or import a module that reads a store's documents as soft tokens.

    A module learns from the documents of `store`, or from the rewards of `env`.

    Returns:
        Its `path`, `parameters`, `bytes` and `status`, and a `report` with the held-out scores beside their controls.

    Example:
        module = agentmem.build_memorilla("docs", out="module.safetensors")
        print(module.report["control"])
    """

    example = (
        "agentmem build-memorilla docs --out module.safetensors --qa questions.jsonl\n"
        "agentmem build-memorilla --env games --out player.safetensors\n"
        "agentmem build-memorilla docs --out module.safetensors --from memorilla/Memorilla-Qwen3-8B/stage3"
        " --model Qwen/Qwen3-8B"
    )
    usual_flags = ("--out", "--qa", "--from", "--min-gain", "--model")

    def plan(self, context: BuildContext) -> "ModulePlan":
        from agentmem_compilers.memorilla.plan import plan_module

        return plan_module(self, context)

    def run(self, plan: "ModulePlan", context: BuildContext) -> ModuleResult:
        from agentmem_compilers.memorilla.build import build_module

        return build_module(plan)

    def summary(self, result: ModuleResult) -> Iterator[str | Table]:
        yield f"{result.path}: {result.status}, {result.parameters:,} parameters, {result.bytes:,} bytes\n"
        rows = [
            (name, f"{figures['score']:.2f}", "{:.2f}-{:.2f}".format(*figures["interval"]))
            for name, figures in result.report["control"].items()
        ]
        yield Table((f"held out ({result.report['held_out']})", "score", "95% interval"), rows)
