"""A generated reply beside transformers."""

from tf_actor.workers.selftest.reference import Reference


def as_positions(prompt, reply):
    """The tokens that were run, and the reply by the positions that gave it."""
    return [*prompt, *(sampled.token for sampled in reply[:-1])], dict(enumerate(reply, len(prompt) - 1))


def assert_agrees(folder, prompt, reply, dtype, choices=None, **options):
    comparison = Reference(folder, choices, **options).compare(*as_positions(prompt, reply), dtype)
    print(f"Logprobs differ by at most {comparison.largest_error:.4f}, of {comparison.bound:.4f} allowed.")
    assert comparison.problem is None


def assert_within(folder, prompt, reply, bound):
    comparison = Reference(folder).compare_within(*as_positions(prompt, reply), bound)
    print(f"{len(prompt)} tokens of prompt: logprobs differ by at most {comparison.largest_error:.4f}")
    assert comparison.problem is None
