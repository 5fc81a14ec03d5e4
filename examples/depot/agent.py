"""An agent for the depot. It prints one OpenAI chat log a task, with its reward.

python agent.py tasks train > train.jsonl
python agent.py run train.jsonl > log.jsonl
python agent.py run test.jsonl --guidelines rules
python agent.py run -        # as the --generator of `evolve` and `calibrate`, which send each task's guidelines
"""

import argparse
import json
import sys
from pathlib import Path

import depot

from agentmem_compilers.agent.setup import AgentSettings, open_agent
from agentmem_compilers.models.memory import Request
from agentmem_compilers.models.settings import ModelSettings
from agentmem_compilers.models.writer import Decoding
from agentmem_stores.sources.messages import Message
from agentmem_stores.sources.questions import Question

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SYSTEM = f"""You run a parcel depot with these tools:
{depot.MANUAL}
wash_truck(truck="..."): wash a truck
Reply with one tool call and nothing else. If a call is refused, correct it."""
EXAMPLES = (
    Message("user", "Wash truck 7."),
    Message("assistant", 'wash_truck(truck="7")'),
    Message("user", "Truck 12 is dirty."),
    Message("assistant", 'wash_truck(truck="12")'),
)
DECODING = Decoding(max_new_tokens=32, batch_size=32)


def attempt(writer, tasks, guidelines, *, retries=True):
    """One log a task. Without `retries`, a task ends at its first refusal, which already settles its reward."""
    shifts = [depot.Shift(task) for task in tasks]
    # A small model follows guidelines far better beside the task than in the system instruction.
    asked = [f"{text}\n\n{task['question']}".strip() for task, text in zip(tasks, guidelines, strict=True)]
    turns = [[*EXAMPLES, Message("user", text)] for text in asked]
    logs = [[{"role": "system", "content": SYSTEM}, {"role": "user", "content": text}] for text in asked]
    for _ in range(depot.MAX_CALLS):
        rows = [row for row, shift in enumerate(shifts) if not shift.is_done and (retries or not shift.refusals)]
        rows.sort(key=guidelines.__getitem__)  # a batch computes the start that its prompts share once
        for start in range(0, len(rows), DECODING.batch_size):
            batch = rows[start : start + DECODING.batch_size]
            replies = writer.write([Request(tuple(turns[row]), SYSTEM) for row in batch], DECODING)
            for row, reply in zip(batch, replies, strict=True):
                name, arguments = depot.parse_call(reply.text) or ("unreadable", {})
                result = shifts[row].call(name, arguments)
                turns[row] += [Message("assistant", reply.text), Message("user", result)]
                call = {"id": "0", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
                logs[row] += [
                    {"role": "assistant", "tool_calls": [call]},
                    {"role": "tool", "tool_call_id": "0", "content": result},
                ]
    return [
        {"task_id": s.task["id"], "reward": int(s.is_done and not s.refusals), "done": s.is_done, "messages": log}
        for s, log in zip(shifts, logs, strict=True)
    ]


def guidelines_for(memory, tasks):
    questions = [Question.of(task["question"]) for task in tasks]
    return [part.text for part in memory.contribute([Request(own.messages) for own in questions], questions)]


def run(options):
    lines = sys.stdin if options.tasks == "-" else Path(options.tasks).read_text().splitlines()
    tasks = [json.loads(line) for line in lines]
    models = ModelSettings(options.model, base_url=options.base_url, dtype=options.dtype)
    with open_agent(AgentSettings(guidelines=options.guidelines, models=models)) as agent:
        texts = guidelines_for(agent.memories[0], tasks) if agent.memories else [t.get("guidelines", "") for t in tasks]
        logs = attempt(agent.writer, tasks, texts)
    print(f"{sum(log['reward'] for log in logs)} of {len(logs)} with no refusal", file=sys.stderr)
    return logs


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["tasks", "run"])
    parser.add_argument("tasks", help="train, tuning or test; for run, a file of tasks or -")
    parser.add_argument("--guidelines", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--base-url")
    parser.add_argument("--dtype", default="auto")
    options = parser.parse_args()
    for record in depot.tasks(options.tasks) if options.action == "tasks" else run(options):
        print(json.dumps(record))


if __name__ == "__main__":
    main()
