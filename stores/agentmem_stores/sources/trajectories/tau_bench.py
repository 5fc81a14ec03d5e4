"""tau-bench records and tau2 simulations. `info.task` holds the answer key, and is never read."""

from typing import Any

from agentmem_stores.sources.trajectories.episode import Episode, Transcript, label, outcome_of
from agentmem_stores.sources.trajectories.openai_chat import add_message


def read(record: dict[str, Any]) -> Episode:
    transcript = Transcript("tau-bench")
    for message in record["traj"] if "traj" in record else record["messages"]:
        if message.get("requestor") != "user":  # In tau2 the simulated customer calls tools too.
            add_message(transcript, message)
    episode = transcript.episode
    episode.outcome = outcome_of((record.get("reward_info") or record).get("reward"))
    episode.status = label(record.get("termination_reason"))
    if not episode.steps and (record.get("info") or {}).get("error"):
        episode.status = f"error: {record['info']['error']}"
    # Task ids start at 0 in each domain, and only the policy's title tells domains apart.
    titles = (line for line in episode.instructions.split("\n") if line.lower().endswith("agent policy"))
    episode.domain = label(record.get("domain")) or next(titles, "")
    return episode
