from agentmem_stores.sources.tools.dialogues import Dialogue as Dialogue  # MOVED
from agentmem_stores.sources.tools.dialogues import dialogue_lines as dialogue_lines  # MOVED
from agentmem_stores.sources.tools.dialogues import dialogue_of as dialogue_of  # MOVED
from agentmem_stores.sources.tools.dialogues import parse_dialogue_lines as parse_dialogue_lines  # MOVED
