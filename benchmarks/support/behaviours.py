"""Seeded contrastive examples of the behaviours that the `find` benchmarks localize."""

import json
import random

from finecut.runtime.prompts.prompt import Message, Prompt

WORDS = """apple river stone window garden pencil tiger cloud bottle mirror candle forest engine
button ladder pepper castle rabbit blanket hammer island jacket lemon market needle ocean pillow
rocket saddle temple valley wallet anchor basket carpet desert eagle feather guitar helmet kitchen
lantern monkey napkin orange parrot queen ribbon silver tunnel uncle violin whale yellow bridge
circle doctor finger glass horse letter moon number paper road school table train village winter
""".split()  # noqa: SIM905


def build_example(prompt, positive, negative):
    return Prompt((Message("user", prompt),), positive=positive, negative=negative)


def build_copying_examples(count, length=10, seed=0):
    """Return induction examples: random words, then their first half, to be continued."""
    rng, examples = random.Random(seed), []
    for _ in range(count):
        *words, distractor = rng.sample(WORDS, length + 1)
        prompt = " ".join(words + words[: length // 2])
        examples.append(build_example(prompt, f" {words[length // 2]}", f" {distractor}"))
    return examples


_TEMPLATES = [
    "List {} tips for {}.",
    "Give me {} tips for {}.",
    "List {} ideas for {}.",
    "Name {} rules for {}.",
]
_TOPICS = """
sleeping well, saving money, studying, running, gardening, writing, travelling, cooking,
cycling, camping, painting, reading faster, moving house, baking bread, public speaking, hiking,
learning French, cleaning, taking photos, playing chess, staying calm, making friends, swimming,
buying a car, working from home, training a dog, eating well, fishing, drawing, singing, knitting,
job interviews, packing, recycling, driving in snow, planning a party, making tea, dancing, skiing,
keeping bees"""


def build_list_examples():
    """Return 80 requests for a list, contrasting a preamble with the first list item.

    The first 32 have no topic in common with the other 48.
    """
    rng, topics = random.Random(0), " ".join(_TOPICS.split()).split(", ")
    rng.shuffle(topics)
    requests = ((template, topic) for topic in topics for template in rng.sample(_TEMPLATES, 2))
    counts = ["three", "four", "five"]
    return [
        build_example(template.format(rng.choice(counts), topic), "Here", "1")
        for template, topic in requests
    ]


def save_examples(path, examples):
    records = (
        {"prompt": prompt.text, "positive": prompt.positive, "negative": prompt.negative}
        for prompt in examples
    )
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
