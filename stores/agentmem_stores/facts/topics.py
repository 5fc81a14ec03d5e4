"""The topics that a record states outright. A fact supersedes another only on one of these, and never on a guess."""

import unicodedata

from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.kinds import Fact


def plain(text: str) -> str:
    """Normalise a text's case, spacing and final punctuation, so that two texts can be compared."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".?! ")


def id_topic(fact: Fact) -> str:
    return content_hash("id", fact.id)


def question_topic(question: str) -> str:
    return content_hash("question", plain(question))


def stated_topics(fact: Fact) -> list[str]:
    """Return the topics of the record's question, and of its subject and relation."""
    topics = [question_topic(fact.question)] if fact.question else []
    if fact.subject and fact.relation:
        topics.append(content_hash("stated relation", plain(fact.subject), plain(fact.relation.replace("_", " "))))
    return topics
