"""Rules that route a fact without asking a model."""

from collections.abc import Collection

from agentmem_compilers.facts.probing import answers_of, given_questions, probe_of
from agentmem_stores.facts.records import NON_WRITE, WRITE_NEW, WRITE_UPDATE, LedgerEntry, Verdict, is_first_person
from agentmem_stores.sources.kinds import Fact

UNPROBED = Verdict(WRITE_NEW, "rule", "no probe could show that the model has all that it says")
KEPT = Verdict(WRITE_NEW, "rule", "--keep-all was given")


def reason_to_stay_searchable(entry: LedgerEntry, paired: Collection[int], now: str) -> str | None:
    """Return why a fact must be neither dropped nor trained in, or None if it may be.

    `paired` are the keys of the facts in unsure pairs.
    """
    if entry.fact.scope:
        return "it has a scope, so it is always stored and never trained in"
    if entry.is_standing:
        return "it is in the profile"
    if entry.turns or is_first_person(entry.fact.text):
        return "it is about a user, whom no model knows, and a later remark may change it"
    if entry.since > now:
        return "it does not hold yet"
    if entry.until:
        return "a later fact is due to replace it" if entry.successor else "it is due to end"
    if entry.key in paired:  # with one of two values in the prompt, a model gives only that one
        return "another fact may hold beside it, and the two must be found together"
    return None


def by_rule(entry: LedgerEntry, paired: Collection[int], now: str) -> Verdict | None:
    """Return the verdict of the first rule that applies, or None if a model must decide."""
    if entry.until and entry.until <= now:
        cause = "a later fact had superseded it" if entry.successor else "it had ended"
        return Verdict(NON_WRITE, "rule", f"{cause} before it was routed")
    if reason := reason_to_stay_searchable(entry, paired, now):
        return Verdict(WRITE_UPDATE if entry.replaces else WRITE_NEW, "rule", reason)
    if entry.replaces:  # the model may hold the old value in some wordings and the new one in others
        return Verdict(WRITE_UPDATE, "rule", "it supersedes an earlier fact")
    return None if can_be_probed(entry.fact) else UNPROBED


def can_be_probed(fact: Fact) -> bool:
    questions = given_questions(fact)
    return bool(probe_of(fact, questions) if questions else answers_of(fact))
