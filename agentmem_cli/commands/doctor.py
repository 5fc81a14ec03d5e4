"""agentmem doctor"""

from agentmem_cli.console import emit, emit_json
from agentmem_cli.options import Common, with_groups

EXAMPLE = "agentmem doctor --json"


@with_groups
def command(*, common: Common) -> None:
    """Show the device, versions and FAISS build, and what to fix."""
    from agentmem_compilers.workflows.doctor import diagnose

    diagnosis = diagnose(common.models)
    if common.json:
        emit_json(diagnosis)
        return
    fixes = diagnosis.pop("fixes")
    for name, value in diagnosis.items():
        shown = ", ".join(f"{key} {part}" for key, part in value.items()) if isinstance(value, dict) else value
        emit(f"{name}: {'; '.join(shown) or 'none' if isinstance(shown, list) else shown}")
    emit("\n" + ("\n".join(f"fix: {fix}" for fix in fixes) or "nothing to fix"))
