from agentmem_compilers.workflows.evaluating.controls import Condition as Condition  # MOVED
from agentmem_compilers.workflows.evaluating.controls import Evaluation as Evaluation  # MOVED
from agentmem_compilers.workflows.evaluating.controls import evaluate as evaluate  # MOVED
