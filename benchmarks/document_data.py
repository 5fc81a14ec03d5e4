"""The document benchmark's data sets, as records: (documents, questions) for training, and others for testing."""

import json
import random

from agentmem_stores.hashing import content_hash
from benchmarks.chat_histories import histories

_TEST_ARTICLES, _TUNING_ARTICLES = 10, 6  # settings were tried on the tuning articles alone
_TEST_QUESTIONS, _TRAINING_USERS, _TEST_USERS = 200, 120, 25


def reassigned(data, part):
    return tuple(_records(data / f"reassigned/{part}-{kind}.jsonl") for kind in ("docs", "qa"))


def squad_articles(data, part):
    """The passages of a part's articles, and all their questions in random order."""
    documents, questions = _records(data / "squad/docs.jsonl"), _records(data / "squad/qa.jsonl")
    titles = sorted({document["title"] for document in documents})
    random.Random(0).shuffle(titles)
    others = _TEST_ARTICLES + _TUNING_ARTICLES
    parts = {"test": titles[:_TEST_ARTICLES], "tuning": titles[_TEST_ARTICLES:others], "train": titles[others:]}
    documents = [document for document in documents if document["title"] in parts[part]]
    ids = {document["id"] for document in documents}
    questions = [question for question in questions if question["doc_ids"][0] in ids]
    random.Random(0).shuffle(questions)
    return documents, questions


def squad(data, part):
    documents, questions = squad_articles(data, part)
    return documents, questions if part == "train" else questions[:_TEST_QUESTIONS]


def mix(data, part):
    """Both sets in one store, with as many questions from each."""
    (facts, on_facts), (passages, on_passages) = reassigned(data, part), squad(data, part)
    return facts + passages, on_facts + on_passages[: len(on_facts)]


def hotpot(data, part):
    """Each question needs two paragraphs. No test paragraph is trained on, and answers of yes or no are left out."""
    tasks = [task for task in _records(data / "hotpotqa/gold_only.jsonl") if task["answers"][0] not in ("yes", "no")]
    random.Random(0).shuffle(tasks)
    tests, others = tasks[:_TEST_QUESTIONS], tasks[_TEST_QUESTIONS:]
    tested = {id for task in tests for id in _paragraphs(task)}
    tasks = tests if part == "test" else [task for task in others if tested.isdisjoint(_paragraphs(task))]
    texts = {id: text for task in tasks for id, text in _paragraphs(task).items()}
    questions = [
        {"question": task["question"], "answers": task["answers"], "doc_ids": [*_paragraphs(task)]} for task in tasks
    ]
    return [{"id": id, "text": text} for id, text in texts.items()], questions


def _paragraphs(task):
    """By a hash, since this copy of the data has no titles."""
    return {content_hash(paragraph["text"])[:12]: paragraph["text"] for paragraph in task["paragraphs"]}


def chats(data, part):
    users = [f"{part}{number}" for number in range(_TRAINING_USERS if part == "train" else _TEST_USERS)]
    return histories(users, unseen_wording=part == "test")


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def _records(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]
