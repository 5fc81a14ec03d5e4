from agentmem_stores.collection.words import ALL_ROWS as ALL_ROWS  # MOVED
from agentmem_stores.collection.words import RowFilter as RowFilter  # MOVED
from agentmem_stores.collection.words import WordRanker as WordRanker  # MOVED
