"""Small pieces of messages."""


def format_count(count: float, noun: str, kind: str = "") -> str:
    number = f"{int(count):,}" if count == int(count) else f"{count:g}"
    return f"{number}{kind} {noun}{'' if count == 1 else 's'}"
