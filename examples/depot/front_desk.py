"""The depot's front desk: eight tools, each with a choice for which the house has a custom.

No result shows a custom, since every well-formed call is answered with OK. Four customs show when a supervisor corrects
the agent. The other four show only in the reward. A task is a success if the first call keeps to the custom.
"""

import random
import re
from dataclasses import dataclass

MAX_CALLS = 2


@dataclass(frozen=True)
class Tool:
    """`requests` has three wordings: the first two are for training and tuning, the last for the test."""

    argument: str
    choice: str
    options: tuple[str, ...]
    custom: str
    requests: tuple[str, str, str]
    corrections: tuple[str, ...] = ()


TOOLS = {
    "book_courier": Tool(
        *("parcel", "carrier", ("swift", "kite", "otter"), "kite"),
        ("Book a courier for parcel {}.", "Parcel {} needs a courier.", "Arrange a courier to collect parcel {}."),
        ("No, we use the kite carrier for couriers here.", "Wrong carrier. Always book couriers with kite."),
    ),
    "print_label": Tool(
        *("parcel", "size", ("large", "medium", "small"), "small"),
        ("Print a label for parcel {}.", "Parcel {} needs a label printed.", "Get me a printed label for parcel {}."),
        ("That won't fit. We only print small labels.", "No. Use the small size for every label."),
    ),
    "refund_order": Tool(
        *("order", "method", ("card", "voucher", "cash"), "voucher"),
        ("Refund order {}.", "Please give a refund for order {}.", "The customer wants order {} refunded."),
        ("Stop, we always refund by voucher.", "Refunds go out as vouchers, as you should know."),
    ),
    "notify_customer": Tool(
        *("order", "channel", ("email", "phone", "sms"), "sms"),
        ("Notify the customer of order {}.", "Tell the customer that order {} is in.", "Let order {}'s buyer know."),
        ("Nobody reads those. From now on, use sms to notify customers.", "We always notify customers by sms."),
    ),
    "store_pallet": Tool(
        *("pallet", "zone", ("north", "south"), "south"),
        ("Store pallet {}.", "Pallet {} needs storing.", "Put pallet {} into storage."),
    ),
    "pack_parcel": Tool(
        *("parcel", "wrap", ("paper", "foam"), "foam"),
        ("Pack parcel {}.", "Parcel {} needs packing.", "Get parcel {} packed up."),
    ),
    "send_van": Tool(
        *("van", "route", ("coast", "hills"), "hills"),
        ("Send van {} out.", "Van {} is ready to be sent.", "Have van {} sent on its round."),
    ),
    "file_claim": Tool(
        *("claim", "queue", ("red", "blue"), "blue"),
        ("File claim {}.", "Claim {} needs filing.", "See that claim {} gets filed."),
    ),
}
MANUAL = "\n".join(
    f'{name}({tool.argument}="...", {tool.choice}="..."): {tool.choice} is {" or ".join(tool.options)}'
    for name, tool in TOOLS.items()
)
EXAMPLE_TOOL = 'wash_truck(truck="...", water="..."): water is cold or warm'
EXAMPLE_CALLS = ('wash_truck(truck="7", water="warm")', 'wash_truck(truck="12", water="cold")')
_PARTS = {"train": (100, 32), "tuning": (300, 24), "test": (500, 96)}


def tasks(part):
    """Question records. No two parts share a number, and the test's wording is its own."""
    first, count = _PARTS[part]
    names, records = list(TOOLS) * count, []
    for index, number in enumerate(random.Random(part).sample(range(first, first + 200), count)):
        wording = TOOLS[names[index]].requests[2 if part == "test" else index // len(TOOLS) % 2]
        records.append({"id": f"desk-{part}-{index}", "question": wording.format(number), "tool": names[index]})
    return records


@dataclass
class Shift:
    """One task being worked on. `remark` is what the supervisor says after the last call, if anything."""

    task: dict
    is_done: bool = False
    refusals: int = 0
    remark: str = ""

    def call(self, name, arguments):
        tool, number = TOOLS[self.task["tool"]], re.search(r"\d+", self.task["question"])[0]
        is_the_job = name == self.task["tool"] and arguments.get(tool.argument) == number
        is_right = is_the_job and arguments.get(tool.choice) == tool.custom
        is_corrected = is_the_job and not is_right and tool.corrections and not self.refusals
        self.remark = tool.corrections[int(number) % 2] if is_corrected else ""
        self.is_done, self.refusals = not self.remark, self.refusals + (not is_right)
        return "OK"
