from agentmem_stores.collection.chats import USER_BONUS as USER_BONUS  # MOVED
from agentmem_stores.collection.chats import Cues as Cues  # MOVED
from agentmem_stores.collection.chats import with_neighbour as with_neighbour  # MOVED
