"""`serve --record`, and compiling what it has recorded."""

import json
import stat
from datetime import UTC, datetime
from pathlib import Path

import pytest

from agentmem_stores.recorded_agents import agents_in
from agentmem_stores.sources.messages import Message
from agentmem_stores.sources.tools.definitions import tools_of
from agentmem_stores.traffic import RecordedConversation, Traffic, TrafficWriter
from tests import samples
from tests.agents import ASKING, PROMPT, TIDE_CALL, TOOLS, calls, result, says, user
from tests.serving import chat, served

SYSTEM = {"role": "system", "content": PROMPT}
ARGUMENTS = json.dumps(TIDE_CALL[1])
SECRET = "hunter2-Xq81-plover"
SHOP = "You sell hats, and nothing else.\nAsk for the size of the head before you offer one."


def sent(events, stream):
    if not stream:
        return 200, json.dumps(events[-1]), "application/json"
    return 200, "".join(f"data: {json.dumps(event)}\n\n" for event in events[:-1]), "text/event-stream"


def large_model(body):
    """It calls the tool for a user, and answers the tool in words. A streamed call comes in two pieces."""
    if "input" in body:
        item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "It is high."}]}
        if body["input"][-1].get("role") == "user":
            item = {"type": "function_call", "call_id": "c0", "name": TIDE_CALL[0], "arguments": ARGUMENTS}
        response = {"id": "resp_1", "status": "completed", "output": [item | {"id": "item_1"}]}
        return sent([{"type": "response.completed", "response": response}, response], body.get("stream"))
    if body["messages"][-1]["role"] == "tool":
        return "It is high."
    pieces = [{"name": TIDE_CALL[0], "arguments": ARGUMENTS[:5]}, {"arguments": ARGUMENTS[5:]}]
    choices = [{"delta": {"tool_calls": [{"index": 0, "id": "c0", "function": piece}]}} for piece in pieces]
    choices += [
        {"delta": {}, "finish_reason": "tool_calls"},
        {"message": calls(TIDE_CALL), "finish_reason": "tool_calls"},
    ]
    return sent([{"choices": [choice]} for choice in choices], body.get("stream"))


@pytest.fixture
def recording(server):
    server.script = large_model
    return lambda *flags: served("--base-url", server.url, "--record", "traffic", *flags)


def recorded():
    return [conversation for _, conversation in Traffic(Path("traffic")).conversations([])]


def talk(client, text=ASKING, system=SYSTEM, **options):
    for messages in ([user(text)], [user(text), calls(TIDE_CALL), result("3.4 m")]):
        body = {"messages": [system, *messages], "tools": TOOLS} | options
        assert client.plain.post("/v1/chat/completions", json=body).status_code == 200


def outline(conversation):
    return [(turn.role, turn.content, [*map(str, turn.tool_calls)]) for turn in conversation.turns]


WHOLE = [
    ("user", ASKING, []),
    ("assistant", "", [f"{TIDE_CALL[0]} {ARGUMENTS}"]),
    ("tool", "3.4 m", []),
    ("assistant", "It is high.", []),
]


@pytest.mark.parametrize("stream", [False, True])
def test_the_requests_of_a_chat_become_one_private_conversation(recording, stream):
    with recording() as client:
        talk(client, stream=stream, user="ana")
    (conversation,) = recorded()
    assert (outline(conversation), conversation.system, conversation.scope) == (WHOLE, PROMPT, "ana")
    assert conversation.tools == tools_of(TOOLS) and not conversation.unlearned
    assert stat.S_IMODE(Path("traffic").stat().st_mode) == 0o700


@pytest.mark.parametrize("history", ["whole", "item_reference", "previous_response_id"])
@pytest.mark.parametrize("stream", [False, True])
def test_so_do_those_of_the_responses_api(recording, stream, history):
    call = {"type": "function_call", "call_id": "c0", "name": TIDE_CALL[0], "arguments": ARGUMENTS}
    output = {"type": "function_call_output", "call_id": "c0", "output": "3.4 m"}
    second = {
        "whole": {"input": [user(ASKING), call, output]},
        "item_reference": {"input": [user(ASKING), {"type": "item_reference", "id": "item_1"}, output]},
        "previous_response_id": {"input": [output], "previous_response_id": "resp_1"},
    }[history]
    with recording() as client:
        for body in ({"input": [user(ASKING)]}, second):
            body |= {"instructions": PROMPT, "tools": TOOLS, "stream": stream}
            assert client.plain.post("/v1/responses", json=body).status_code == 200
    (conversation,) = recorded()
    assert (outline(conversation), conversation.system, conversation.unlearned) == (WHOLE, PROMPT, set())


def test_a_secret_is_on_no_disk_and_a_reply_that_the_client_made_up_is_not_learned(recording, tmp_path):
    with recording() as client:
        chat(client, [user(f"password: {SECRET}"), says("Noted."), user(f"Use {SECRET} for ana@example.org")])
    (conversation,) = recorded()
    assert not samples.holders(tmp_path, SECRET.encode()) and "ana@example.org" in conversation.turns[2].content
    assert conversation.unlearned == {1}


def test_a_secret_that_a_later_turn_reveals_leaves_the_earlier_ones(recording, server, tmp_path):
    server.script = lambda _: "Noted."
    with recording() as client:
        chat(client, f"Try {SECRET}")
        chat(client, [user(f"Try {SECRET}"), says("Noted."), user(f"I mean password: {SECRET}")])
    assert len(recorded()) == 1 and not samples.holders(tmp_path, SECRET.encode())


def test_what_cannot_be_learned_is_answered_and_not_recorded(recording, server, capsys):
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,x"}}]}
    with recording() as client:
        assert chat(client, [image]).choices
        server.script = lambda _: sent([{"choices": [{"message": says("It is"), "finish_reason": "length"}]}], False)
        assert chat(client, "Hi").choices
    assert not recorded() and capsys.readouterr().err.count("but not recorded") == 2


def test_an_erased_user_stays_out_although_a_client_has_the_history(recording, agentmem, tmp_path):
    with recording() as client:
        talk(client, "Tide at Quixville?", user="ana")
        talk(client, user="ben")
    assert agentmem("forget", "traffic", "--scope", "ana", "--json").json["removed"] == 1
    history = [user("Tide at Quixville?"), calls(TIDE_CALL), result("3.4 m"), says("It is high."), user("And now?")]
    with recording() as client:
        chat(client, history, user="ana")
    assert not samples.holders(tmp_path, b"Quixville") and agentmem("verify", "traffic").code == 0
    assert [row["scope"] for row in agentmem("inspect", "traffic", "--ids", "--json").json["records"]] == ["ben"]


def test_past_its_limit_the_oldest_conversations_go(tmp_path):
    traffic = TrafficWriter(tmp_path / "traffic", 20_000)
    for number in range(200):
        traffic.add(RecordedConversation("", (Message("user", f"{number} " + "x" * 200), Message("assistant", "Yes"))))
        assert sum(file.stat().st_size for file in traffic.files()) <= 20_000
    numbers = [int(conversation.turns[0].content.split()[0]) for conversation in recorded()]
    assert len(numbers) > 40 and min(numbers) > 100 and max(numbers) == 199


def test_recording_needs_a_server_no_memories_and_a_folder_of_its_own(agentmem, server, write):
    assert agentmem("serve", "--record", "traffic").failed(2, "--base-url")
    flags = ["serve", "--port", 0, "--base-url", server.url, "--record"]
    assert agentmem(*flags, "traffic", "--docs", "docs").failed(2, "no --docs")
    assert agentmem(*flags, write("notes/mine.txt", "Mine").parent).failed(2, "other files")


def prompts_in(systems, scope=str):
    turns = (Message("user", "Hi"), Message("assistant", "Hello"))
    found = [
        (Path(str(number)), RecordedConversation(system, turns, (), scope(number), "2031-05-04"))
        for number, system in enumerate(systems)
    ]
    return [(agent.prompt, len(agent.conversations)) for agent in agents_in(found)]


def test_a_line_that_varies_makes_no_new_prompt_and_another_prompt_does():
    desk = [f"Today is 2031-05-04.\n{PROMPT}\nThe wind is {'high' if n % 2 else 'low'}.\nCaller {n}" for n in range(30)]
    assert prompts_in(desk) == [(PROMPT, 30)]
    assert prompts_in([f"Be kind.\n{system}" for system in [*desk, *[SHOP] * 12, "Rare."]]) == [
        (f"Be kind.\n{PROMPT}", 30),
        (f"Be kind.\n{SHOP}", 12),
    ]


def test_what_only_one_owner_sends_is_never_a_prompt():
    profile = f"{PROMPT}\n" + "She keeps her boat at the third pier, and owes two months of fees. " * 3
    assert prompts_in([profile] * 12 + [PROMPT] * 12, lambda n: "ana" if n < 12 else "ben") == [(PROMPT, 24)]
    assert prompts_in([profile] * 12, lambda _: "ana") == []


def test_traffic_compiles_to_a_skill_for_each_prompt_which_its_client_then_gets(recording, agentmem, quick, tmp_path):
    today = {"role": "system", "content": f"{PROMPT}\nToday is {datetime.now(UTC).date()}."}
    with recording() as client:
        for number in range(12):
            talk(client, f"Marguerite asks of tide {number}", today, user=f"user-{number}")
            talk(client, f"Hat {number}", {"role": "system", "content": SHOP})
    building = ["compile-skill", "--examples", "traffic", "--out", "lib", *quick, "--steps", 2]
    names = sorted(skill["name"] for skill in agentmem(*building, "--json").json["skills"])
    assert [name[:-5] for name in names] == ["you-are-the-harbour-desk", "you-sell-hats-and-nothing-else"]
    assert not [word for word in (b"Marguerite", b"user-3") if samples.holders(tmp_path / "lib", word)]
    with served("--skills", "lib") as client:
        tomorrow = [{"role": "system", "content": f"{PROMPT}\nToday is 2099-01-01."}, user("Who asks of tide 1")]
        compiled = chat(client, tomorrow, tools=TOOLS, max_tokens=1).compiled
    assert (compiled["skill"], compiled["system"], compiled["tools_in_prompt"]) == (names[0], True, [])
    assert agentmem(*building, "--check").code == 0
    agentmem("forget", "traffic", "--scope", "user-3")
    assert agentmem(*building, "--check").code == 3


def test_a_given_prompt_takes_only_its_own_conversations(recording, agentmem, models, write):
    with recording() as client:
        for number in range(6):
            talk(client, f"Tide {number}", user="ana")
        talk(client, "A hat", {"role": "system", "content": SHOP}, user="ana")
    building = ["compile-skill", "--examples", "traffic", "--out", "lib", "--model", models / "model", "--dry-run"]
    assert agentmem(*building).failed(2, "7 recorded", "--system-file")
    outcome = agentmem(*building, "--system-file", write("desk.txt", PROMPT), "--json")
    assert outcome.json["skills"][0]["prompts"] == 12 and "1 recorded conversation(s) of other prompts" in outcome.err
