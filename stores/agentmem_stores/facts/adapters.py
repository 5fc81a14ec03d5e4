from agentmem_stores.facts.rounds import CONFIG as CONFIG  # MOVED
from agentmem_stores.facts.rounds import WEIGHTS as WEIGHTS  # MOVED
from agentmem_stores.facts.rounds import AdapterFiles as AdapterFiles  # MOVED
from agentmem_stores.facts.rounds import current_adapter as current_adapter  # MOVED
