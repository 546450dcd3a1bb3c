"""How the simulator reports a broken rule."""


class Violation(AssertionError):
    """The scheduler broke one of its rules."""


def require(condition: object, rule: str) -> None:
    if not condition:
        raise Violation(rule)
