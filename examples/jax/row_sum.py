"""The sum of each row."""

size = 256


def row_sum(x):
    return x.sum(axis=-1)


input_shapes = [(size, size)]
