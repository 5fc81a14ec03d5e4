from agentmem_stores.privacy.clearing import Clearer as Clearer  # MOVED
from agentmem_stores.privacy.clearing import FindNames as FindNames  # MOVED
