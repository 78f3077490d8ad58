"""Short ways to feed and to question the `suffix` drafter."""

import random

from ngramd.shm import DraftOptions


def suffix(namespace=None, **options):
    return DraftOptions(drafter="suffix", namespace=namespace, **{"min_confidence": 0} | options)


def novel_text(length, seed=0, lowest=1000):
    """No token comes twice, so each has one right successor."""
    return random.Random(seed).sample(range(lowest, lowest + 1_000_000), length)


def respond(client, namespace, response, prompt=(1, 2, 3)):
    request = client.open(list(prompt), suffix(namespace))
    client.propose([request], [response], 0)
    client.finish(request)


def draft_after(client, namespace, prompt, k=8):
    request = client.open(prompt, suffix(namespace))
    (draft,) = client.propose([request], [[]], k).tolist()
    client.finish(request)
    return draft


def knows(client, namespace, text):
    return draft_after(client, namespace, text[:12]) == text[12:20]


def decode(client, options, prompt, response, k=8):
    """Return the drafts, and how many of the response's tokens came from them."""
    request = client.open(prompt, options)
    new_tokens, position, accepted, drafts = response[:1], 1, 0, []
    while position < len(response):
        drafts += client.propose([request], [new_tokens], k).tolist()
        pairs = zip(drafts[-1], response[position:], strict=False)
        right = next((n for n, (a, b) in enumerate([*pairs, (0, 1)]) if a != b))
        new_tokens = response[position : position + right + 1]
        position += len(new_tokens)
        accepted += right
    client.propose([request], [new_tokens], 0)
    client.finish(request)
    return drafts, accepted


def forked_text(rng, length):
    """Phrases that share their starts, so that most contexts have several successors."""
    phrases, text = [rng.choices(range(12), k=rng.randint(1, 9)) for _ in range(15)], []
    while len(text) < length:
        text += rng.choice(phrases) if rng.random() < 0.9 else text[-50:][:30]
    return text[:length]


def paths_of(drafts):
    """For each row, the tokens from the root to each of its nodes."""
    rows = []
    for draft, parents in zip(drafts.tolist(), drafts.parents.tolist(), strict=True):
        rows.append(paths := [])
        for token, parent in zip(draft, parents, strict=False):
            assert -1 <= parent < len(paths)
            paths.append((*paths[parent], token) if parent >= 0 else (token,))
    return rows
