from agentmem_stores.sources.tools.examples import MAX_EXAMPLE_CHARACTERS as MAX_EXAMPLE_CHARACTERS  # MOVED
from agentmem_stores.sources.tools.examples import ExampleReader as ExampleReader  # MOVED
from agentmem_stores.sources.tools.examples import Examples as Examples  # MOVED
