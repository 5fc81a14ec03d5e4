"""Made-up chat histories, from model-written templates. A question shares no topic word with its evidence.

Each fact has four wordings: three for the training users, and the last for the test users alone.
"""

import random
from datetime import date, timedelta

FACTS = {
    "Which instrument do I play?": (
        "cello violin piano flute guitar trumpet harp drums clarinet banjo oboe accordion",
        "Spent all Sunday practising scales on the {}.",
        "The neighbours complained about my {} rehearsals again.",
        "My {} teacher says the recital is in a month.",
        "I carried the {} to orchestra and my back aches.",
    ),
    "Which city is my home?": (
        "Lisbon Oslo Denver Madrid Dublin Toronto Vienna Sydney Boston Prague Seattle Berlin",
        "Our landlord here in {} raised the rent.",
        "I finally unpacked the last box after moving to {}.",
        "My daily commute across {} takes an hour now.",
        "We signed a long lease on a flat in central {}.",
    ),
    "What is my job?": (
        "nurse lawyer plumber teacher pilot dentist chef librarian electrician journalist farmer architect",
        "Ten years as a {} and the paperwork still surprises me.",
        "They promoted me to senior {} last week.",
        "Being the only {} on shift is exhausting.",
        "The pay for a {} like me has barely risen.",
    ),
    "What kind of pet do I have?": (
        "dog cat rabbit parrot hamster tortoise ferret goldfish pony lizard snake canary",
        "Took the {} to the vet this morning.",
        "Someone needs to feed our {} while we are away.",
        "The {} escaped again and hid behind the shed.",
        "The children named our new {} Biscuit.",
    ),
    "Which sport do I do?": (
        "tennis rugby golf hockey cricket boxing rowing fencing judo basketball volleyball badminton",
        "My knee hurts after last night's {} training.",
        "We lost the {} tournament, but I was on form.",
        "I renewed my membership at the {} club.",
        "Coach moved my {} session to six in the morning.",
    ),
    "Which food am I allergic to?": (
        "peanuts eggs milk shrimp sesame soy wheat almonds kiwi celery mustard strawberries",
        "My throat swelled up after a trace of {}.",
        "The doctor says even a little {} could put me in hospital.",
        "I check every label for {} since that rash.",
        "I came out in hives because the salad had {} in it.",
    ),
    "Which language am I learning?": (
        "Spanish French German Italian Japanese Korean Greek Polish Turkish Swedish Arabic Dutch",
        "These {} verb endings will not stay in my head.",
        "I did fifty {} flashcards on the bus.",
        "My evening class in {} has an oral exam soon.",
        "I got through a whole {} newspaper with a dictionary.",
    ),
    "What make is my car?": (
        "Toyota Ford Volvo Honda Fiat Audi Mazda Nissan Subaru Renault Tesla Jeep",
        "The garage wants a fortune to fix the brakes on the {}.",
        "Someone scratched our {} outside the supermarket.",
        "I drove the {} to the coast on one tank.",
        "The old {} failed its inspection on two bald tyres.",
    ),
}
# Some small talk is near a question's topic, and some names a possible answer that is not the user's.
_SMALL_TALK = {
    "Can you suggest a recipe with {}?": "rice lentils mushrooms eggs almonds spinach beans leeks",
    "What should a tourist see in {}?": "Rome Cairo Madrid Vienna Lima Tokyo Boston Athens",
    "Please help me word an email about the {}.": "invoice deadline budget meeting refund delay survey holiday",
    "Recommend a documentary about {}.": "whales volcanoes cricket jazz bridges chess boxing glaciers",
    "How do I get a {} stain out of a shirt?": "coffee wine grass ink mustard oil paint rust",
    "Who invented the {}?": "piano telescope radio banjo bicycle zip compass lift",
    "My cousin wants a present that involves {}.": "gardening puzzles golf painting cooking astronomy pottery maps",
    "Why does my {} keep making that noise?": "fridge laptop boiler printer kettle phone fan dishwasher",
    "Is it hard to become a {}?": "vet pilot baker judge diver chef translator sculptor",
    "Tell me a fact about the {}.": "moon octopus ferret Sahara tortoise Nile violin heart",
}
_REPLIES = ("I see.", "Thanks for telling me.", "Let us go through it.", "Happy to help with that.", "Tell me more.")
CONVERSATIONS, EXCHANGES = 12, 5


def histories(names, unseen_wording):
    """Chat records, each user in a scope of their own, and one question for each fact of each user."""
    records, questions = [], []
    talk = [template.format(word) for template, words in _SMALL_TALK.items() for word in words.split()]
    for user in names:
        chance = random.Random(user)
        said = chance.sample(talk, CONVERSATIONS * EXCHANGES)
        places = chance.sample(range(len(said)), len(FACTS))
        for place, (question, (pool, *wordings)) in zip(places, FACTS.items(), strict=True):
            answer = chance.choice(pool.split())
            said[place] = (wordings[-1] if unseen_wording else chance.choice(wordings[:-1])).format(answer)
            ids = [f"{user}-{place // EXCHANGES}"]
            questions.append({"question": question, "answer": answer, "doc_ids": ids, "scope": user})
        for number in range(CONVERSATIONS):
            day = date(2025, 1, 1) + timedelta(30 * number + chance.randrange(30))
            turns = [
                {"role": role, "content": content}
                for text in said[number * EXCHANGES :][:EXCHANGES]
                for role, content in (("user", text), ("assistant", chance.choice(_REPLIES)))
            ]
            records.append({"id": f"{user}-{number}", "scope": user, "date": day.isoformat(), "messages": turns})
    return records, questions
