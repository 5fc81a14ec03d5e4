"""What a reader sees in the HTML report, in headless Chromium. No model is loaded."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest

from agentmem_compilers.agent.agent import Answer
from agentmem_compilers.jobs.build import Table
from agentmem_compilers.romem.scoring import ReaderOutcome, RomemEvaluation
from agentmem_compilers.workflows.evaluating.controls import Condition, Evaluation
from agentmem_compilers.workflows.evaluating.report import agent_report, romem_report
from agentmem_stores.sources.kinds import Task
from agentmem_stores.sources.questions import Question

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
PHONE = {"width": 360, "height": 740}
HOSTILE = '"></dd></summary><script>document.title = "run"</script><img src=x onerror=alert(1)> &amp; {{ 7 * 7 }}'
SUBJECT = {
    "Model": "Qwen/Qwen2.5-0.5B-Instruct",
    "Skills": "/builds/" + "a_long_folder_name_" * 6 + "/lib",
    "Team": "latent: planner, critic, solver",
    "Questions": "tests.jsonl",
}
ROMEM_CONDITIONS = ["none", "text", "memory", "wrong", "chain of thought", "self-ask", "top-k", "no profile"]
ROMEM_CONDITIONS += ["no write operator", "best fixed format"]
QUESTIONS = [
    replace(Question.of("How long do I have to return a parcel?", "returns"), answers=("45 days",)),
    replace(Question.of(HOSTILE, HOSTILE), answers=("never",), forbid=HOSTILE),
    replace(Question.of("Where is order " + "A1" * 150 + "?", "order"), answers=("in Leeds",)),
]
RIGHT = ["You have 45 days.\nKeep the receipt.", "Never.", "It is in Leeds."]
REPLIES = {
    "none": ["About a month.", "Never.", ""],
    "text": RIGHT,
    "memory": [RIGHT[0], HOSTILE, "x" * 400],
    "wrong": ["Zebras.", "Zebras.", "Zebras."],
    **dict.fromkeys(("rag", "passage", "soft", "hybrid", "oracle", "no adapter", "single", "no steps"), RIGHT),
}


def answered_with(replies):
    pairs = zip(QUESTIONS, replies, strict=True)
    return Condition([Answer(question, text, {}, (), 40 + len(text), 8, False, 0.5) for question, text in pairs])


EVALUATION = Evaluation(QUESTIONS, {name: answered_with(texts) for name, texts in REPLIES.items()}, ["full"])


def page_of(*failed_gates, subject=SUBJECT):
    return replace(agent_report(EVALUATION), subject=subject, failed_gates=failed_gates).html()


@pytest.fixture(scope="module")
def browser():
    if not (executable := next(filter(None, map(shutil.which, BROWSERS)), None)):
        pytest.skip(f"none of {', '.join(BROWSERS)} is on PATH")
    playwright = pytest.importorskip("playwright.sync_api", reason="pip install playwright")
    with (
        playwright.sync_playwright() as driver,
        driver.chromium.launch(executable_path=executable, args=QUIET) as chromium,
    ):
        yield chromium


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report from a file. Afterwards, checks that it asked for no other file and caused no error or dialog."""
    path, page, requests, problems = tmp_path / "report.html", browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))

    def open_report(html):
        path.write_text(html, "utf-8")
        page.goto(path.as_uri())
        return page

    yield open_report
    page.close()
    assert (requests, problems) == ([path.as_uri()], [])


def definitions(locator):
    """The terms of a definition list, each with its visible text."""
    return dict(zip(*(locator.locator(tag).all_inner_texts() for tag in ("dt", "dd")), strict=True))


def open_everything(page):
    for summary in page.locator("details:not([open]) > summary").element_handles():
        summary.click()


def romem_page():
    tasks = [Task(str(number), "Which river flows through Corlumby?", ("Ultore",), (), (), {}) for number in (1, 2)]
    cost = SimpleNamespace(tokens=90, seconds=0.5, truncated=False)

    def outcomes(answer):
        return [
            ReaderOutcome(task, "small", reader, "", cost, answer) for reader in ("small", "large") for task in tasks
        ]

    conditions = {name: outcomes("Ultore" if name == "memory" else "No idea") for name in ROMEM_CONDITIONS}
    evaluation = RomemEvaluation(conditions, "observations")
    table = Table(["writer", "reader", "F1"], [["small", SUBJECT["Model"] * 3, "1.000"]])
    return replace(romem_report(evaluation, "hash"), tables=[table], subject=SUBJECT).html()


def test_the_first_screen_names_what_was_evaluated(show):
    page = show(page_of("memory 0.333 is not 0.3 above none 0.333"))
    assert list(definitions(page.locator("#subject")).items()) == list(SUBJECT.items())
    for text in ("3 questions were answered", "Gate failed: memory 0.333"):
        assert page.get_by_text(text).bounding_box()["y"] < page.viewport_size["height"]


def test_each_condition_is_explained_in_its_own_words(show):
    meanings = definitions(show(page_of()).locator("#conditions"))
    assert list(meanings) == [*REPLIES, "full"]
    assert len(set(meanings.values())) == len(meanings)
    assert not any("Another way" in meaning for meaning in meanings.values())
    assert "no memory" in meanings["none"] and "should not help" in meanings["wrong"]
    assert [name for name, meaning in meanings.items() if "not run" in meaning] == ["full"]


def test_a_click_on_a_question_shows_every_conditions_reply(show):
    questions = show(page_of()).locator(".question")
    assert questions.count() == len(QUESTIONS)
    assert not questions.first.get_by_text("Zebras.").is_visible()
    questions.first.get_by_text(QUESTIONS[0].text).click()
    assert definitions(questions.first) == {"expected": "45 days"} | {
        f"{name} {'failed' if name in ('none', 'wrong') else 'passed'}": replies[0] for name, replies in REPLIES.items()
    }


def test_markup_from_users_and_models_is_shown_and_not_run(show):
    page = show(page_of(HOSTILE, subject={HOSTILE: HOSTILE}))
    open_everything(page)
    question = page.locator(".question").nth(1)
    assert definitions(page.locator("#subject")) == {HOSTILE: HOSTILE}
    assert page.locator(".gate").inner_text() == f"Gate failed: {HOSTILE}"
    assert question.locator("summary").inner_text() == f"{HOSTILE}: {HOSTILE}"
    assert definitions(question)["memory failed"] == HOSTILE
    broken = page.locator(".change", has_text="Broken (1)").locator("td").all_inner_texts()
    assert broken == [HOSTILE, f"never\nforbid: {HOSTILE}", "Never.", HOSTILE]
    assert (page.locator("script, img").count(), page.title()) == (0, "Evaluation")


def test_romems_page_explains_its_own_conditions_and_lists_each_readers_replies(show):
    page = show(romem_page())
    meanings = definitions(page.locator("#conditions"))
    assert list(meanings) == ROMEM_CONDITIONS
    assert "another task" in meanings["wrong"] and "observations" in meanings["best fixed format"]
    assert not any("Another way" in meaning for meaning in meanings.values())
    assert page.get_by_text("The score is F1").is_visible()
    (question := page.locator(".question", has_text="2, read by large")).locator("summary").click()
    assert definitions(question).items() >= {("memory F1 1.00", "Ultore"), ("none F1 0.00", "No idea")}


@pytest.mark.parametrize("report", [lambda: page_of(HOSTILE), romem_page], ids=["eval", "romem"])
def test_the_page_fits_a_phone(show, report):
    page = show(report())
    page.set_viewport_size(PHONE)
    overflow = "document.documentElement.scrollWidth - document.documentElement.clientWidth"
    assert page.evaluate(overflow) == 0
    open_everything(page)
    assert page.evaluate(overflow) == 0
