"""The drafting rule by brute force, and histories that make it hard."""

from ngramd.shm import DraftOptions


def oracle_start(history, lookup_min, lookup_max, tie):
    """Where the draft starts in the history, or the history's length if nothing matches."""
    for n in range(min(lookup_max, len(history) - 1), lookup_min - 1, -1):
        suffix = history[-n:]
        starts = range(len(history) - n)
        for start in starts if tie == "earliest" else reversed(starts):
            if history[start] == suffix[0] and history[start : start + n] == suffix:
                return start + n
    return len(history)


def oracle_draft(history, options, k):
    start = oracle_start(history, options.prompt_lookup_min, options.prompt_lookup_max, options.tie)
    draft = []
    for token in history[start : start + k]:
        if options.max_model_len and len(history) + len(draft) >= options.max_model_len:
            break
        if token < 0 or (options.vocab_size and token >= options.vocab_size):
            break
        draft.append(token)
        if token in options.stop_tokens:
            break
    return draft


def knotty_tokens(rng, length):
    """Few distinct tokens, in runs, short periods and long copies that may overlap their source."""
    alphabet = rng.choice([2, 3, 8, 500])
    tokens = []
    while len(tokens) < length:
        size = rng.choice([1, 3, 10, 40, 150])
        if tokens and rng.random() < 0.6:
            distance = rng.randint(1, rng.choice([min(3, len(tokens)), len(tokens)]))
            for _ in range(size):
                tokens.append(tokens[-distance])
        else:
            tokens += [rng.randrange(alphabet) for _ in range(size)]
    return tokens[:length]


def random_options(rng):
    lookup_min = rng.choice([1, 1, 2, 3, 5, 17])
    return DraftOptions(
        prompt_lookup_min=lookup_min,
        prompt_lookup_max=lookup_min + rng.choice([0, 1, 4, 10, 35]),
        tie=rng.choice(["earliest", "latest"]),
    )
