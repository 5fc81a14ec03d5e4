"""Examples for an agent that has no logs, written by a teacher from its prompt and its tools."""

import json
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice

from agentmem_compilers.models.generator import Decoding, Reply, TextGenerator, write_cached
from agentmem_compilers.models.request import Request
from agentmem_compilers.progress import Note, Progress, Step
from agentmem_compilers.skill.inputs import SkillInputs
from agentmem_compilers.skill.options import AgentRecipe
from agentmem_compilers.skill.text.prompts import write_messages, write_prompts
from agentmem_stores.errors import ModelError
from agentmem_stores.privacy.clearing import Clearer
from agentmem_stores.sources.messages import TOOL, Message, ToolCall
from agentmem_stores.sources.questions import Question
from agentmem_stores.sources.tools.definitions import NONE, Tool, Toolset
from agentmem_stores.sources.tools.dialogues import Dialogue
from agentmem_stores.sources.tools.schemas import in_schema_order

_CALLING_SHARE = 0.7
_RESULT_TOKENS = 48
_RESULT_SYSTEM = "You play a software tool. Reply with the short JSON result that the call would return."
_RESULT_SHOT = (
    Message("user", 'Tool: Looks up the weather.\nCall: get_weather {"city": "Oslo"}'),
    Message("assistant", '{"sky": "cloudy", "celsius": 4}'),
)


@dataclass(frozen=True)
class ExampleWriter:
    """Generates an agent's example conversations with a teacher.

    With `is_student`, the teacher is the model being trained. It is then no better at choosing a tool, so it is told
    which one to call.
    """

    teacher: TextGenerator
    inputs: SkillInputs
    recipe: AgentRecipe
    is_student: bool
    progress: Progress

    def write(self) -> list[Dialogue]:
        """Answer the user's prompts if there are any, and otherwise messages that the teacher invents."""
        asked = [(question, self._toolset) for question in self.inputs.prompts[: self.recipe.max_prompts]]
        asked = asked or self._invented()
        replies = self._replies([self._request(question.messages, tools) for question, tools in asked], "replies")
        dialogues = [self._dialogue(question, reply) for (question, _), reply in zip(asked, replies, strict=True)]
        usable = [dialogue for dialogue in dialogues if dialogue]
        if dropped := len(dialogues) - len(usable):
            cause = "were empty, broke their pattern, or called a tool with a value that the user never gave"
            self.progress(
                Note(f"{self.inputs.name}: {dropped} of {len(dialogues)} written replies {cause}, and were left out")
            )
        if len(usable) < 2 and not self.inputs.examples:
            raise ModelError(
                f"{self.inputs.name}: too few usable examples were written; give --examples or a stronger --teacher"
            )
        return Clearer(self.inputs.own_text).dialogues(self._with_results(usable))

    @property
    def _toolset(self) -> Toolset | None:
        return Toolset(self.inputs.tools) if self.inputs.tools else None

    def _invented(self) -> list[tuple[Question, Toolset | None]]:
        """Invent user messages. Most call for a tool, each in turn; the rest are about the rules, or everyday ones."""
        recipe, toolset = self.recipe, self._toolset
        tools = list(islice(cycle(self.inputs.tools), round(_CALLING_SHARE * recipe.written_prompts)))
        label, options = f"{self.inputs.name}: writing requests", (recipe.seed, recipe.decoded_rows)
        messages = write_messages(self.teacher, [*map(_topic, tools)], *options, label, self.progress)
        asked = {
            message: toolset.choosing(tool.name) if self.is_student else toolset
            for message, tool in zip(messages, tools, strict=True)
            if message and toolset
        }
        others = write_prompts(
            self.teacher, self.inputs.source, recipe.written_prompts - len(tools), *options, self.progress
        )
        in_words = replace(toolset, choice=NONE) if toolset and self.is_student else toolset
        return [
            *((Question.of(text), tools) for text, tools in asked.items()),
            *((question, in_words) for question in others.questions),
        ]

    def _request(self, turns: Sequence[Message], toolset: Toolset | None) -> Request:
        return Request(tuple(turn for turn in turns if turn.role != "system"), self.inputs.source.body, toolset=toolset)

    def _dialogue(self, question: Question, reply: Reply) -> Dialogue | None:
        context = " ".join(turn.content for turn in question.messages) + self.inputs.source.body
        calls = [self._grounded(call, context.casefold()) for call in reply.tool_calls]
        answer = Message("assistant", reply.text, tuple(call for call in calls if call))
        if None in calls or not (reply.text or calls) or not question.is_followed_by(reply.text):
            return None
        request = Request.of(question.messages, "")
        cut = frozenset([len(request.turns)] if reply.truncated and not calls else [])
        return Dialogue((*request.turns, answer), request.system, cut=cut, place=f"the written example {question.id}")

    def _grounded(self, call: ToolCall, context: str) -> ToolCall | None:
        """Drop the optional arguments that do not occur in `context`.

        Return None for an unknown tool, or for a required id that the teacher invented.
        """
        if (tool := next((tool for tool in self.inputs.tools if tool.name == call.name), None)) is None:
            return None
        root, arguments = tool.parameters, {}
        for name, value in in_schema_order(call.arguments, root, root).items():
            is_free_text = isinstance(value, str) and '"enum"' not in json.dumps(root.get("properties", {}).get(name))
            if not (self.is_student and is_free_text) or (value.strip() and value.casefold() in context):
                arguments[name] = value
            elif name in root.get("required", ()):
                if " " not in value.strip():  # a summary may be in the teacher's own words, but not an id
                    return None
                arguments[name] = value
        return ToolCall.of(call.name, {name: arguments[name] for name in call.arguments if name in arguments}, call.id)

    def _with_results(self, dialogues: list[Dialogue]) -> list[Dialogue]:
        """Add an invented result and a reply to some calls. Otherwise the student would never learn to stop calling."""
        calling = [row for row, dialogue in enumerate(dialogues) if len(dialogue.turns[-1].tool_calls) == 1]
        rows = sorted(random.Random(self.recipe.seed).sample(calling, math.ceil(len(calling) / 2)))
        calls, toolset = [dialogues[row].turns[-1].tool_calls[0] for row in rows], self._toolset or Toolset()
        asked = [Message("user", f"Tool: {toolset.named(call.name).description}\nCall: {call}") for call in calls]
        results = self._replies(
            [Request((*_RESULT_SHOT, turn), _RESULT_SYSTEM) for turn in asked], "results", _RESULT_TOKENS
        )
        answered = {
            row: (*dialogues[row].turns, Message(TOOL, result.text, tool_call_id=call.id))
            for row, call, result in zip(rows, calls, results, strict=True)
            if result.text
        }
        requests = [self._request(turns, replace(toolset, choice=NONE)) for turns in answered.values()]
        for (row, turns), reply in zip(answered.items(), self._replies(requests, "replies to results"), strict=True):
            if reply.text:
                cut = frozenset([len(turns)] if reply.truncated else [])
                dialogues[row] = replace(dialogues[row], turns=(*turns, Message("assistant", reply.text)), cut=cut)
        return dialogues

    def _replies(self, requests: Sequence[Request], stage: str, tokens: int | None = None) -> list[Reply]:
        decoding = Decoding(
            tokens or self.recipe.reply_tokens, seed=self.recipe.seed, batch_size=2 * self.recipe.batch_size
        )
        label, replies = f"{self.inputs.name}: writing {stage}", []
        for reply in write_cached(self.teacher, requests, decoding):
            replies.append(reply)
            self.progress(Step(label, len(replies), len(requests)))
        return replies


def _topic(tool: Tool) -> str:
    names = [
        name.replace("_", " ") for name in tool.parameters.get("required") or tool.parameters.get("properties", {})
    ]
    details = f" The user gives the {', '.join(names[:4])}." if names else ""
    return f"{tool.description or tool.name.replace('_', ' ')}{details}"
