"""`agentmem.train_romem`"""

from agentmem_compilers.jobs.keywords import taking
from agentmem_compilers.romem.job import TrainedOperators, TrainRomem


@taking(TrainRomem)
def train_romem(build: TrainRomem) -> TrainedOperators:
    """Train the operators that carry notes from any model to any other.

    Returns:
        The `path` and `status`, the `rounds` and the `best_round`, and each reader's `gain` in F1 on held-out tasks.

    Example:
        operators = agentmem.train_romem("tasks.jsonl", pool="pool.yaml", out="operators.safetensors", rounds=1)
        print(operators.gain)
    """
    return build.make(build.reporter)
