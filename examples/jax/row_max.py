"""The largest value of each row."""

size = 256


def row_max(x):
    return x.max(axis=-1)


input_shapes = [(size, size)]
