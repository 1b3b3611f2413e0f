"""The work in one sample of training, forward and backward, in closed form."""

from scaling.config.settings import MlpShape, Model, TransformerShape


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
