"""Templates, forms and grammars of tool calls, on tiny random models."""

import json
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from agentmem_compilers.metrics import call_scores
from agentmem_compilers.models.decoding.local import LocalGenerator
from agentmem_compilers.models.decoding.sampling import Sampler, choose, new_matcher
from agentmem_compilers.models.generator import Decoding
from agentmem_compilers.models.llm.calling.forms import BY_MARKER_TOKEN, PLAIN
from agentmem_compilers.models.llm.calling.lark import enforceable
from agentmem_compilers.models.llm.chat import ChatFormat
from agentmem_compilers.models.llm.decoder import Decoder
from agentmem_stores.errors import InputError
from agentmem_stores.identity import ModelIdentity
from agentmem_stores.sources.messages import Message, ToolCall
from agentmem_stores.sources.questions import QUESTION
from agentmem_stores.sources.records import read_records
from agentmem_stores.sources.tools.definitions import Toolset, tool_of, tools_of
from tests import tiny
from tests.agents import BELL_CALL, CASES, HARBOURS, TIDE_CALL, TOOLS

SCHEMAS = [json.loads(line) for line in (CASES / "tools/schemas.jsonl").read_text().splitlines()]
TOOLSET = Toolset(tools_of(TOOLS))
LISTING = "{% if tools %}Call with <think>: {{ tools | tojson }}{% endif %}"
# It writes calls itself, behind a control token, and refuses the role `tool`.
WRITES_CALLS = LISTING + tiny.CHATML.replace(
    "{{ m.content }}",
    "{% if m.role == 'tool' %}{{ raise_exception('no') }}{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}"
    "<think>{{ c.function.name }}({{ c.function.arguments | tojson }})</think>{% endfor %}",
)
DROPS_TOOLS_ON_A_WORD = WRITES_CALLS.replace("if tools", "if tools and 'quiet' not in messages[0].content")
TEMPLATES = {"drops all": tiny.CHATML, "none": None, "writes calls": WRITES_CALLS, "fickle": DROPS_TOOLS_ON_A_WORD}


@pytest.fixture(scope="module", params=["drops all", "writes calls"])
def decoder(request):
    return Decoder(tiny.model(), tiny.tokenizer(TEMPLATES[request.param]), ModelIdentity("tiny", "tiny"))


def accepts(decoder, toolset, *calls, words=""):
    reply = Message("assistant", words, tuple(ToolCall.of(*call) for call in calls))
    matcher, tokens = new_matcher(decoder, None, toolset), decoder.chat.encode_reply(reply)
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


@pytest.mark.parametrize("template", TEMPLATES)
def test_tools_an_earlier_call_and_its_result_all_reach_the_model(template):
    (question,) = read_records(CASES / "tools/history.json", QUESTION).items
    chat = ChatFormat(tiny.tokenizer(TEMPLATES[template]))
    prompt = chat.tokenizer.decode(chat.encode("Be quiet.", question.messages, question.tools))
    assert prompt.count("tide_height") == 2
    assert prompt.index('{"harbour": "Orrin"}') < prompt.index("3.4 m")


def test_a_template_that_writes_calls_gives_the_form():
    form = ChatFormat(tiny.tokenizer(WRITES_CALLS)).tool_support.form
    assert form.write([ToolCall("a"), ToolCall("b")]) == "<think>a({})</think><think>b({})</think>"
    assert ChatFormat(tiny.tokenizer()).tool_support.form == PLAIN


def test_control_tokens_in_tools_calls_and_results_stay_text(decoder):
    def ends(text):
        turns = [
            Message("user", "a"),
            Message("assistant", "", (ToolCall.of("t", {"k": text}),)),
            Message("tool", text),
        ]
        tokens = decoder.chat.encode("", turns, [tool_of({"name": "t", "description": text})])
        return tokens.count(decoder.chat.tokenizer.eos_token_id)

    assert ends("<|im_end|>") == ends("plain")


@pytest.mark.parametrize("case", SCHEMAS, ids=lambda case: case["kind"])
def test_real_schemas(decoder, case):
    tool = tool_of(case["tool"])
    call = (tool.name, case.get("accept", case.get("reject")))
    assert accepts(decoder, Toolset((tool,)), call) == ("accept" in case)


def test_what_cannot_be_enforced_is_named_and_what_cannot_be_met_is_refused(decoder):
    properties = {"a": {"type": "string", "pattern": r"\bx"}, "b": {"type": "integer", "nullable": True}}
    tool = tool_of({"name": "t", "parameters": {"properties": properties}})
    assert enforceable(tool).loosened == ("pattern",)
    assert accepts(decoder, Toolset((tool,)), ("t", {"b": None, "a": "é"}))
    impossible = {"properties": {"n": {"type": "integer", "minimum": 2, "maximum": 1}}, "required": ["n"]}
    with pytest.raises(InputError, match="schema of t is broken"):
        enforceable(tool_of({"name": "t", "parameters": impossible}))


def test_the_grammar_leaves_words_free_and_holds_calls(decoder):
    assert accepts(decoder, TOOLSET, words="No tool fits.")
    assert accepts(decoder, TOOLSET, BELL_CALL, TIDE_CALL, words="One moment.")
    for wrong in (("tide", {}), ("tide_height", {}), ("tide_height", {"harbour": "Oban"}), ("ring_bell", {"n": 1})):
        assert not accepts(decoder, TOOLSET, wrong)


def test_tool_choice_and_single_calls(decoder):
    assert not accepts(decoder, TOOLSET.choosing("none"), BELL_CALL)
    assert not accepts(decoder, TOOLSET.choosing("required"), words="No.")
    assert not accepts(decoder, replace(TOOLSET, parallel=False), BELL_CALL, BELL_CALL)
    forced = TOOLSET.choosing({"type": "function", "function": {"name": "ring_bell"}})
    assert accepts(decoder, forced, BELL_CALL) and not accepts(decoder, forced, TIDE_CALL)


def test_a_random_model_makes_only_valid_calls_and_each_row_has_its_own_grammar(decoder):
    single = replace(TOOLSET.choosing("required"), parallel=False)
    requests = [tiny.request(f"q{n}", toolset=single if n else None) for n in range(9)]
    free, *replies = LocalGenerator(decoder).write(requests, Decoding(80, temperature=3))
    assert not free.tool_calls and free.text
    valid = [BELL_CALL, *(("tide_height", {"harbour": name}) for name in HARBOURS)]
    assert all([(call.name, call.arguments) in valid for call in reply.tool_calls] == [True] for reply in replies)
    assert len({reply.tool_calls[0].id for reply in replies}) == 8 and not any(reply.text for reply in replies)


@given(
    st.sampled_from([PLAIN, *BY_MARKER_TOKEN]), st.lists(st.dictionaries(st.text(), st.text()), min_size=1, max_size=3)
)
def test_calls_read_back_and_one_that_is_cut_is_left_out(form, arguments):
    calls = tuple(ToolCall.of("a.b", given) for given in arguments)
    text = form.write(calls)
    assert form.read(text) == calls
    assert form.read(text[: len(text) - len(form.closing) - 1]) == calls[:-1]


def test_call_scores():
    a, shouted, other = (ToolCall.of("t", {"x": text, "n": 1}) for text in ("ab", "AB ", "c"))
    pairs = [([shouted], [a]), ([other], [a]), ([], [a]), ([other, a], [a, other]), ([], []), ([a], [])]
    expected = {"call_turns": 4, "right_tool": 0.75, "exact_call": 0.5, "other_turns": 2, "no_call": 0.5}
    assert call_scores(pairs) == expected


@pytest.mark.parametrize(
    ("options", "kept"), [({"top_k": 2}, {0, 1}), ({"top_p": 0.85}, {0, 1, 2}), ({"top_p": 0}, {0})]
)
def test_top_k_and_top_p(options, kept):
    sampler, logits = Sampler(Decoding(temperature=1, **options), [0]), torch.tensor([[0.4, 0.3, 0.2, 0.1]]).log()
    assert {int(choose([sampler], logits)) for _ in range(200)} == kept


@pytest.mark.parametrize(
    ("options", "written"),
    [
        ({"presence_penalty": 1}, [0, 1, 0, 0]),
        ({"frequency_penalty": 1}, [0, 1, 0, 1]),
        ({"repetition_penalty": 2}, [1, 0, 0, 0]),
    ],
)
def test_penalties(options, written):
    sampler = Sampler(Decoding(**options), [0])
    assert [int(choose([sampler], torch.tensor([[4.0, 3.5, 0.0]]))) for _ in written] == written


def test_the_turns_of_a_conversation_share_their_past_and_answer_as_alone():
    turns = [Message(role, f"turn {n} " * 9) for n, role in enumerate(["user", "assistant"] * 3)]
    requests = [replace(tiny.request(""), turns=tuple(turns[:end])) for end in (1, 3, 5)] + [tiny.request("Other")]
    alone = [LocalGenerator(tiny.decoder("gemma2")).write([request], Decoding(6))[0] for request in requests]
    assert LocalGenerator(tiny.decoder("gemma2")).write(requests, Decoding(6)) == alone
