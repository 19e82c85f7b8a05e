"""The one way in which the soak fails."""


class Violation(Exception):
    """A promise of the library's was broken."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Violation(otherwise)
