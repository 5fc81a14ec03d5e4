"""`review --pending` on a terminal takes one key for each lesson."""

import os
import subprocess
import sys
import time

import pytest

from tests.logs import corrected

termios = pytest.importorskip("termios")

RULES = ["We use pnpm here.", "Always run the formatter first.", "Never edit generated files.", "Always sign commits."]


class Terminal:
    def __init__(self, *arguments):
        self._keyboard, screen = os.openpty()
        command = [sys.executable, "-m", "agentmem_cli", *arguments]
        self.process = subprocess.Popen(command, stdin=screen, stdout=screen, stderr=screen)
        os.close(screen)
        self.shown = b""

    def answer(self, question, typed, *, is_key=True):
        while question.encode() not in self.shown:
            self.shown += os.read(self._keyboard, 4096)
        # What is typed before the program turns off line editing is thrown away.
        while is_key and self.process.poll() is None and termios.tcgetattr(self._keyboard)[3] & termios.ICANON:
            time.sleep(0.01)
        os.write(self._keyboard, typed.encode())

    def close(self):
        code = self.process.wait(60)
        os.close(self._keyboard)
        return code


@pytest.fixture
def pending(agentmem, write):
    log = write("log.jsonl", [corrected(f"No, {rule}", task=f"Task {number}.") for number, rule in enumerate(RULES)])
    agentmem("extract-guidelines", log, "--out", "rules", "--no-model")
    return agentmem("review", "rules", "--pending", "--json").json["guidelines"]


def decided(agentmem, guidelines):
    now = {guideline["id"]: guideline for guideline in agentmem("review", "rules", "--json").json["guidelines"]}
    return [(now[guideline["id"]]["status"], now[guideline["id"]]["text"]) for guideline in guidelines]


def test_each_key_decides_the_lesson_that_is_shown(agentmem, pending):
    terminal = Terminal("review", "rules", "--pending")
    for number, key in enumerate("sRae", 1):
        terminal.answer(f"{number} of 4:", key)
    terminal.answer("New words", "Ask first.\n", is_key=False)
    assert terminal.close() == 0
    texts = [guideline["text"] for guideline in pending]
    expected = [("held", texts[0]), ("rejected", texts[1]), ("active", texts[2]), ("active", "Ask first.")]
    assert decided(agentmem, pending) == expected
    assert b"The agent called: npm install" in terminal.shown


@pytest.mark.parametrize("key", ["q", "\x04"])
def test_leaving_early_keeps_what_was_decided(agentmem, pending, key):
    terminal = Terminal("review", "rules", "--pending")
    terminal.answer("1 of 4:", "a")
    terminal.answer("2 of 4:", key)
    assert terminal.close() == 0
    assert [status for status, _ in decided(agentmem, pending)] == ["active", "held", "held", "held"]
