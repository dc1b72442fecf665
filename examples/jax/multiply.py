"""The elementwise product of two matrices."""

size = 256


def multiply(x, y):
    return x * y


input_shapes = [(size, size), (size, size)]
