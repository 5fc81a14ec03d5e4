"""Searching a store's lessons for people's names. A lesson that has one waits for review."""

from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.progress import Note
from agentmem_stores.guidelines.concerns import put_verdicts, read_verdicts, wording_key
from agentmem_stores.guidelines.database import GuidelineStore
from agentmem_stores.guidelines.derived import derived_guidelines


def has_unsearched(store: GuidelineStore) -> bool:
    return bool(_wordings(store).keys() - read_verdicts(store).keys())


def search_for_names(draft: GuidelineStore, runtime: Runtime) -> None:
    """Search each wording once. The recogniser is loaded only if there is a new one."""
    wordings, verdicts = _wordings(draft), read_verdicts(draft)
    if new := {key: texts for key, texts in wordings.items() if key not in verdicts}:
        names = runtime.recogniser.names([text for texts in new.values() for text in texts])
        verdicts |= {key: any(names[text] for text in texts) for key, texts in new.items()}
    put_verdicts(draft, {key: verdicts[key] for key in wordings})


def waiting_notes(count: int, store: object) -> list[Note]:
    advice = f"and no agent gets them; see `agentmem review {store} --pending`"
    return [Note(f"{count:,} guideline(s) await approval, {advice}")] if count else []


def _wordings(store: GuidelineStore) -> dict[str, tuple[str, str]]:
    """Variants count too, since a later build with no model may make one of them the lead."""
    guidelines = derived_guidelines(store, with_sources=False)
    pairs = (pair for guideline in guidelines for pair in ((guideline.text, guideline.trigger), *guideline.variants))
    return {wording_key(*pair): pair for pair in pairs}
