from agentmem_compilers.guidelines.job import ExtractGuidelines as ExtractSettings  # noqa: F401  # MOVED
from agentmem_compilers.guidelines.options import DeliveryOptions as Delivery  # noqa: F401  # MOVED
from agentmem_compilers.guidelines.options import DeliveryOptions as DeliveryOptions  # MOVED
