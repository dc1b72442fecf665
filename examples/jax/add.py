"""The sum of two matrices."""

size = 256


def add(x, y):
    return x + y


input_shapes = [(size, size), (size, size)]
