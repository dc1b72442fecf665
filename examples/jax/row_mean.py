"""The mean of each row."""

size = 256


def row_mean(x):
    return x.mean(axis=-1)


input_shapes = [(size, size)]
