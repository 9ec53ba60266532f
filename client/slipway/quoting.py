"""A caller's value, as an error message shows it."""


def shown(value: object) -> str:
    try:
        return repr(value)[:60]
    except (RecursionError, ValueError):  # it nests too deeply, or has thousands of digits
        return f"an outsize {type(value).__name__}"
