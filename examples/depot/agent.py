"""An agent for the depot. It prints one OpenAI chat log a task, with its reward.

python agent.py tasks train > train.jsonl
python agent.py run train.jsonl > log.jsonl
python agent.py run test.jsonl --guidelines rules
python agent.py tasks train --place front-desk
python agent.py run -        # as the --generator of `evolve` and `calibrate`, which send each task's guidelines
"""

import argparse
import json
import sys
from collections import Counter, defaultdict
from pathlib import Path

import depot
import front_desk

import agentmem

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
PLACES = {"depot": depot, "front-desk": front_desk}
SYSTEM = """You run a parcel depot with these tools:
{0.MANUAL}
{0.EXAMPLE_TOOL}
Reply with one tool call and nothing else. If a call is refused, correct it."""
EXAMPLE_TASKS = ("Wash truck 7.", "Truck 12 is dirty.")
REPLY_TOKENS = 32
BATCH_SIZE = 12


def message(role, content):
    return {"role": role, "content": content}


def attempt(ask_all, tasks, guidelines, *, retries=True, place=depot):
    """One log a task. Without `retries`, a task ends at its first refusal, which already settles its reward."""
    shifts, system = [place.Shift(task) for task in tasks], message("system", SYSTEM.format(place))
    pairs = zip(EXAMPLE_TASKS, place.EXAMPLE_CALLS, strict=True)
    examples = [turn for task, call in pairs for turn in (message("user", task), message("assistant", call))]
    # A small model follows guidelines far better beside the task than in the system instruction.
    asked = [f"{text}\n\n{task['question']}".strip() for task, text in zip(tasks, guidelines, strict=True)]
    turns = [[system, *examples, message("user", text)] for text in asked]
    logs = [[system, message("user", text)] for text in asked]
    for _ in range(place.MAX_CALLS):
        rows = [row for row, shift in enumerate(shifts) if not shift.is_done and (retries or not shift.refusals)]
        for batch in batches(rows, guidelines, BATCH_SIZE):
            replies = ask_all([turns[row] for row in batch])
            for row, reply in zip(batch, replies, strict=True):
                name, arguments = depot.parse_call(reply.text) or ("unreadable", {})
                result = shifts[row].call(name, arguments)
                turns[row] += [message("assistant", reply.text), message("user", shifts[row].remark or result)]
                call = {"id": "0", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
                logs[row] += [
                    {"role": "assistant", "tool_calls": [call]},
                    {"role": "tool", "tool_call_id": "0", "content": result},
                ]
                if shifts[row].remark:
                    logs[row].append(message("user", shifts[row].remark))
    return [
        {"task_id": s.task["id"], "reward": int(s.is_done and not s.refusals), "done": s.is_done, "messages": log}
        for s, log in zip(shifts, logs, strict=True)
    ]


def batches(rows, guidelines, size):
    """A batch computes the start that its prompts share once, so tasks with the same guidelines go together."""
    counts, groups = Counter(guidelines[row] for row in rows), defaultdict(list)
    for row in sorted(rows, key=guidelines.__getitem__):
        groups[guidelines[row] if counts[guidelines[row]] >= 3 else None].append(row)
    return [group[start : start + size] for group in groups.values() for start in range(0, len(group), size)]


def run(options):
    lines = sys.stdin if options.tasks == "-" else Path(options.tasks).read_text().splitlines()
    tasks = [json.loads(line) for line in lines]
    models = {"model": options.model, "base_url": options.base_url, "dtype": options.dtype}
    texts = [task.get("guidelines", "") for task in tasks]
    if options.guidelines:
        deliveries = agentmem.deliver(options.guidelines, [task["question"] for task in tasks], **models)
        texts = [delivered.text for delivered in deliveries]
    with agentmem.load(max_new_tokens=REPLY_TOKENS, batch_size=BATCH_SIZE, **models) as agent:
        logs = attempt(agent.ask_all, tasks, texts, place=PLACES[options.place])
    print(f"{sum(log['reward'] for log in logs)} of {len(logs)} with no refusal", file=sys.stderr)
    return logs


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["tasks", "run"])
    parser.add_argument("tasks", help="train, tuning or test; for run, a file of tasks or -")
    parser.add_argument("--place", choices=PLACES, default="depot")
    parser.add_argument("--guidelines", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--base-url")
    parser.add_argument("--dtype", default="auto")
    options = parser.parse_args()
    for record in PLACES[options.place].tasks(options.tasks) if options.action == "tasks" else run(options):
        print(json.dumps(record))


if __name__ == "__main__":
    main()
