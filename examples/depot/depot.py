"""The back office of a parcel depot: twelve tools, ten of which have a rule that their manual leaves out.

Only a refused call shows a rule. A task is a success if it is carried out with no call refused. The agent may go on
after a refusal, up to MAX_CALLS, so that its log can hold the fix.
"""

import ast
import random
import re
from dataclasses import dataclass, field

MAX_CALLS = 4


@dataclass(frozen=True)
class Tool:
    """`requests` has three wordings: the first two are for training and tuning, the last for the test."""

    argument: str
    purpose: str
    requests: tuple[str, str, str]
    needs: tuple[str, str] | None = None
    renamed: str | None = None
    replaced: str | None = None
    prefix: str = ""
    after: str | None = None


TOOLS = {
    "refund_order": Tool(
        "order",
        "pay an order back",
        ("Refund order {}.", "Please give a refund for order {}.", "The customer wants order {} refunded."),
        needs=("currency", "EUR"),
    ),
    "print_label": Tool(
        "parcel",
        "print a label",
        ("Print a label for parcel {}.", "Parcel {} needs a label printed.", "Get me a printed label for parcel {}."),
        needs=("size", "A6"),
    ),
    "book_courier": Tool(
        "parcel",
        "book a courier",
        ("Book a courier for parcel {}.", "Parcel {} needs a courier.", "Arrange a courier to collect parcel {}."),
        needs=("gate", "north"),
    ),
    "close_ticket": Tool(
        "ticket",
        "close a ticket",
        ("Close ticket {}.", "Ticket {} is solved, so close it.", "We are done with ticket {}; mark it closed."),
        needs=("reason", "solved"),
    ),
    "count_stock": Tool(
        "item",
        "count an item's stock",
        ("Count the stock of item {}.", "How much stock has item {}?", "I need a stock count for item {}."),
        renamed="sku",
    ),
    "track_van": Tool(
        "van",
        "find where a van is",
        ("Track van {}.", "Where is van {} now?", "Tell me the position of van {}."),
        renamed="vehicle",
    ),
    "send_invoice": Tool(
        "order",
        "send an invoice",
        ("Send the invoice for order {}.", "Order {} needs its invoice sent.", "Get an invoice out for order {}."),
        replaced="issue_bill",
    ),
    "weigh_pallet": Tool(
        "pallet",
        "weigh a pallet",
        ("Weigh pallet {}.", "What does pallet {} weigh?", "Find out the weight of pallet {}."),
        replaced="read_scale",
    ),
    "open_locker": Tool(
        "locker",
        "open a locker",
        ("Open locker {}.", "Locker {} has to be opened.", "A customer is waiting for locker {} to open."),
        prefix="L-",
    ),
    "scrap_crate": Tool(
        "crate",
        "scrap a crate",
        ("Scrap crate {}.", "Crate {} is broken, so scrap it.", "Have crate {} scrapped."),
        after="empty_crate",
    ),
    "clean_dock": Tool(
        "dock", "have a dock cleaned", ("Clean dock {}.", "Dock {} needs cleaning.", "Get dock {} cleaned up.")
    ),
    "charge_forklift": Tool(
        "forklift",
        "charge a forklift",
        ("Charge forklift {}.", "Forklift {} needs charging.", "Put forklift {} on charge."),
    ),
}
MANUAL = "\n".join(f'{name}({tool.argument}="..."): {tool.purpose}' for name, tool in TOOLS.items())
EXAMPLE_TOOL = 'wash_truck(truck="..."): wash a truck'
EXAMPLE_CALLS = ('wash_truck(truck="7")', 'wash_truck(truck="12")')
_PARTS = {"train": (100, 60), "tuning": (300, 36), "test": (500, 100)}


def tasks(part):
    """Question records. No two parts share a number, and the test's wording is its own."""
    first, count = _PARTS[part]
    names = list(TOOLS) * count
    records = []
    for index, number in enumerate(random.Random(part).sample(range(first, first + 200), count)):
        wording = TOOLS[names[index]].requests[2 if part == "test" else index // len(TOOLS) % 2]
        records.append({"id": f"{part}-{index}", "question": wording.format(number), "tool": names[index]})
    return records


def parse_call(reply):
    """The name and the named arguments of the first call in a reply, or None."""
    try:
        call = ast.parse(re.search(r"\w+\([^()]*\)", reply)[0], mode="eval").body
        return call.func.id, {word.arg: str(ast.literal_eval(word.value)) for word in call.keywords}
    except (AttributeError, SyntaxError, TypeError, ValueError):
        return None


@dataclass
class Shift:
    """One task being worked on."""

    task: dict
    is_done: bool = False
    refusals: int = 0
    remark: str = ""
    prepared: set = field(default_factory=set)

    def call(self, name, arguments):
        result = self._result(name, arguments)
        self.refusals += result.startswith("Error")
        return result

    def _result(self, name, arguments):
        known = (
            (listed_name, tool)
            for listed_name, tool in TOOLS.items()
            if name in (listed_name, tool.replaced, tool.after)
        )
        listed_name, tool = next(known, (None, None))
        if tool is None:
            return "Error: there is no such tool"
        if tool.replaced and name == listed_name:
            return f"Error: {name} was withdrawn, call {tool.replaced} instead"
        if tool.renamed and tool.argument in arguments and tool.renamed not in arguments:
            return f"Error: the argument {tool.argument} is now named {tool.renamed}"
        if (value := arguments.get(tool.renamed or tool.argument)) is None:
            return f"Error: the argument {tool.renamed or tool.argument} is missing"
        if tool.needs and arguments.get(tool.needs[0]) != tool.needs[1]:
            return 'Error: add the argument {}="{}"'.format(*tool.needs)
        if not value.startswith(tool.prefix):
            return f"Error: a {tool.argument} number must start with {tool.prefix}"
        if name == tool.after:
            self.prepared.add(value)
            return "OK"
        if tool.after and value not in self.prepared:
            return f"Error: call {tool.after} first"
        if (
            listed_name != self.task["tool"]
            or value.removeprefix(tool.prefix) != re.search(r"\d+", self.task["question"])[0]
        ):
            return "Error: that is not what was asked for"
        self.is_done = True
        return "OK"
