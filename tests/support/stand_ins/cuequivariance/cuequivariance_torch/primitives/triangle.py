"""Each function only says that it was reached."""


def triangle_multiplicative_update(x, direction="outgoing", mask=None, **options):
    return "their update"


def triangle_attention():
    return "their attention"
