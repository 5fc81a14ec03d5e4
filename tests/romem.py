"""Two-step tasks, and two scripted readers that want opposite formats."""

import re

import yaml

from tests import samples

FILLER = "Nothing else of note is on this page."


def task(number):
    pages = [f"The key of box b{number} is k{number}. {FILLER}", f"{FILLER} The key k{number} opens door d{number}."]
    hops = [f"Which key has box b{number}?", "Which door does #1 open?"]
    return {
        "question": f"Where does box b{number} lead?",
        "answer": f"d{number}",
        "paragraphs": [{"text": page, "supporting": True} for page in pages],
        "decomposition": [{"question": hop, "paragraph": place, "answer": "GOLD"} for place, hop in enumerate(hops)],
    }


def reply(body):
    """The reader `terse` fails when given whole pages, and `wordy` fails without them. `judge` accepts any door."""
    context, _, question = body["messages"][-1]["content"].rpartition("Question: ")
    if body["model"] == "judge":
        return "Yes." if "Reply: d" in question else "No."
    found = re.search(r"k\d+" if "Which key" in question else r"d\d+", context)
    is_lost = "lead" in question and (FILLER in context) == (body["model"] == "terse")
    return found[0] if found and not is_lost else "no idea"


def pool(url):
    descriptions = {"terse": "zzz quiz xq", "wordy": "Likes long and patient explanations."}
    return {
        "models": [{"id": id, "description": description, "base_url": url} for id, description in descriptions.items()]
    }


def training(models):
    paths = ["--model", models / "model", "--encoder", models / "encoder", "--dtype", "fp32"]
    return ["train-romem", "tasks.jsonl", "--pool", "pool.yaml", "--rounds", 2, "--epochs", 6, *paths, "--json"]


def set_up(folder, server):
    server.script = reply
    samples.write(folder / "tasks.jsonl", [task(number) for number in range(16)])
    samples.write(folder / "pool.yaml", yaml.safe_dump(pool(server.url)))
