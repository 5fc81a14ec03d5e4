"""`export`: planning it, running it, and what it prints."""

from pathlib import Path
from typing import TYPE_CHECKING

from agentmem_compilers.jobs.build import Build, BuildContext
from agentmem_compilers.workflows.exporting.options import ADAPTER_FORMATS, Exported, ExportOptions

if TYPE_CHECKING:
    from agentmem_compilers.workflows.exporting.build import AdapterPlan
    from agentmem_compilers.workflows.exporting.guideline_text import GuidelineTextPlan


class Export(ExportOptions, Build["AdapterPlan | GuidelineTextPlan", Exported]):
    example = (
        "agentmem export lib --skill support --format gguf --out support.gguf\n"
        "agentmem export facts --format peft --out adapter\n"
        "agentmem export rules --format markdown --out AGENTS.md --repo ."
    )
    usual_flags = ("--format", "--out", "--skill", "--repo", "--check")

    def plan(self, context: BuildContext) -> "AdapterPlan | GuidelineTextPlan":
        from agentmem_stores.skill_library import is_library

        if self.format in ADAPTER_FORMATS or is_library(Path(self.store)):
            from agentmem_compilers.workflows.exporting.build import plan_adapter

            return plan_adapter(self, context)
        from agentmem_compilers.workflows.exporting.guideline_text import plan_guideline_text

        return plan_guideline_text(self, context)

    def run(self, plan: "AdapterPlan | GuidelineTextPlan", context: BuildContext) -> Exported:
        return plan.export(context.progress)

    def summary(self, result: Exported) -> list[str]:
        return [result.text.removesuffix("\n")] if result.text else []
