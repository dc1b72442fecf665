"""The product of two square matrices."""

size = 256
width = size // 2


def matmul(a, b):
    return a @ b


input_shapes = [(width, width), (width, width)]
