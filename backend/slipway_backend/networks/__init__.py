"""Networks that are written once in Python, against operators that each engine supplies."""
