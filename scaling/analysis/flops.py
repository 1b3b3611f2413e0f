"""The work in one sample of training, forward and backward, in closed form."""

from scaling.config.settings import MlpShape, Model, TransformerShape

ADAM_BYTES = 28  # a weight and two moments read and written, and a gradient read, in fp32


def flops_per_sample(shape: Model) -> float | None:
    """None for a model whose work has to be counted by running it."""
    if isinstance(shape, TransformerShape):
        return _transformer(shape)
    if isinstance(shape, MlpShape):
        # The first layer's input needs no gradient, which saves one product of its three.
        weights = shape.layers * shape.width**2 + shape.width * shape.classes
        return float(6 * weights - 2 * shape.width**2)
    return None


def _transformer(shape: TransformerShape) -> float:
    """6N + 12 x layers x width x context a token (PaLM, appendix B).

    N counts the weights of matrix products, the output head among them. Causal attention gets no
    discount.
    """
    weights = 12 * shape.layers * shape.width**2 + shape.vocabulary * shape.width
    if shape.family == "bert":
        weights += shape.width**2  # its head has a hidden layer
    return float(shape.context * (6 * weights + 12 * shape.layers * shape.width * shape.context))


def bytes_per_pass(shape: Model, batch: int, element_bytes: int) -> float | None:
    """What the matrix products of a forward and backward pass move, if each reads its operands and
    writes its result once, and attention's scores never leave the chip."""
    if isinstance(shape, TransformerShape):
        rows, width = batch * shape.context, shape.width
        block = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
        layers = block * shape.layers + [(width, width)] * (shape.family == "bert")
        layers.append((width, shape.vocabulary))
        attention = 4 * shape.layers * rows * width  # queries, keys, values and the result
    elif isinstance(shape, MlpShape):
        rows, attention = batch, 0
        layers = [(shape.width, shape.width)] * shape.layers + [(shape.width, shape.classes)]
    else:
        return None
    forward = attention + sum(rows * (ins + outs) + ins * outs for ins, outs in layers)
    return float(3 * forward * element_bytes)  # each product has two more in the backward pass
