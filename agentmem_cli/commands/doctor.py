"""agentmem doctor"""

from agentmem_cli.console import emit, emit_json
from agentmem_cli.options import Common

EXAMPLE = "agentmem doctor --json"


def command(*, common: Common) -> None:
    from agentmem_compilers.workflows.doctor import diagnose

    diagnosis = diagnose(common.models)
    if common.json:
        emit_json(diagnosis)
        return
    fixes = diagnosis.pop("fixes")
    for name, value in diagnosis.items():
        emit(f"{name}: {_shown(value)}")
    emit("\n" + ("\n".join(f"fix: {fix}" for fix in fixes) or "nothing to fix"))


def _shown(finding: object) -> str:
    if isinstance(finding, dict):
        return ", ".join(f"{name} {value}" for name, value in finding.items())
    if isinstance(finding, list):
        return "; ".join(finding) or "none"
    return str(finding)
