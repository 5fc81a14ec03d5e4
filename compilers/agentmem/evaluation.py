"""`agentmem.evaluate`"""

from agentmem_compilers.jobs.keywords import taking
from agentmem_compilers.workflows.evaluating.job import Evaluate, Scores


@taking(Evaluate)
def evaluate(evaluation: Evaluate) -> Scores:
    """Score memories beside three controls: no memory, the same knowledge as text, and the wrong memory.

    A gate that fails raises `agentmem.errors.ScoreError`, whose `result` has the scores.

    Returns:
        The number of `questions`, and `conditions`: for `none`, `text`, `memory` and `wrong`, a `score` and `tokens`.

    Example:
        scores = agentmem.evaluate("questions.jsonl", skills="lib", report="report.html")
        print({name: condition.score for name, condition in scores.conditions.items()})
    """
    from agentmem_compilers.workflows.evaluating.run import run_evaluation

    return run_evaluation(evaluation, evaluation.reporter)
