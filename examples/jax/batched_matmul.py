"""A batch of matrix products."""

size = 256
batch = 16
width = size // 8


def batched_matmul(a, b):
    return a @ b


input_shapes = [(batch, width, width), (batch, width, width)]
