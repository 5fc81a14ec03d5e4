"""OpenHands events: actions and observations of V0, and the typed events of V1."""

from typing import Any

from agentmem_stores.sources.trajectories.episode import Episode, Transcript, label, text_of

_NOT_CALLS = ("recall", "change_agent_state", "null", "condensation")
_NOT_RESULTS = ("recall", "agent_state_changed", "null", "condense")
_ARGUMENTS = ("command", "code", "path", "url", "old_str", "new_str", "file_text", "browser_actions", "final_thought")


def is_event(item: dict[str, Any]) -> bool:
    is_v0 = isinstance(item.get("action"), str) != isinstance(item.get("observation"), str)
    return is_v0 or label(item.get("kind")).endswith("Event")


def read(record: dict[str, Any]) -> Episode:
    transcript = Transcript("openhands")
    for entry in record.get("history") or record.get("events") or record.get("items") or ():
        for event in entry if isinstance(entry, list) else [entry]:  # Old histories are (action, observation) pairs.
            (_add_v1_event if "kind" in event else _add_v0_event)(transcript, event)
    episode = transcript.episode
    task = episode.task or text_of(record.get("instruction"))
    episode.task = task.split("<issue_description>", 1)[-1].split("</issue_description>")[0].strip()
    episode.status = label(record.get("error"))
    return episode


def _add_v0_event(transcript: Transcript, event: dict[str, Any]) -> None:
    action, observation, fields = event.get("action"), event.get("observation"), event.get("args") or event
    if action == "system":
        transcript.system(text_of(fields.get("content")))
    elif action == "message":
        source = event.get("source") or ("agent" if transcript.episode.task else "user")
        (transcript.user if source == "user" else transcript.say)(text_of(fields.get("content")))
    elif action and action not in _NOT_CALLS:
        transcript.say(text_of(fields.get("thought")))
        transcript.call(action, {name: fields[name] for name in _ARGUMENTS if fields.get(name)}, event.get("id"))
    elif observation and observation not in _NOT_RESULTS:
        extras = event.get("extras") or event
        exit_code = (extras.get("metadata") or extras).get("exit_code")
        flagged = observation in ("error", "user_rejected")
        transcript.result(event.get("content"), event.get("cause"), flagged=flagged, exit_code=exit_code)


def _add_v1_event(transcript: Transcript, event: dict[str, Any]) -> None:
    kind, id = event["kind"], event.get("tool_call_id")
    if kind == "SystemPromptEvent":
        transcript.system(text_of([event.get("system_prompt") or ""]))
    elif kind == "MessageEvent":
        text = text_of(event["llm_message"].get("content"))
        (transcript.user if event.get("source") == "user" else transcript.say)(text)
    elif kind == "ActionEvent":
        transcript.say(text_of(event.get("thought")))
        arguments = {name: value for name, value in (event.get("action") or {}).items() if name != "kind"}
        transcript.call(event.get("tool_name"), arguments, id)
    elif kind == "ObservationEvent":
        observation = event["observation"]
        transcript.result(
            observation.get("content"), id, flagged=observation.get("is_error"), exit_code=observation.get("exit_code")
        )
    elif kind == "AgentErrorEvent":
        transcript.result(event.get("error"), id, flagged=True)
    elif kind == "UserRejectObservation":
        transcript.result(f"The user rejected this action: {label(event.get('rejection_reason'))}", id, flagged=True)
