"""The work in one sample of GPT training, in closed form."""

from scaling.config.settings import Model


def gpt_flops_per_sample(shape: Model) -> float:
    """6N + 12 x layers x width x context a token, forward and backward (PaLM, appendix B).

    N counts the weights of matrix products, the output head among them. Causal attention gets no
    discount.
    """
    weights = 12 * shape.layers * shape.width**2 + shape.vocabulary * shape.width
    return float(shape.context * (6 * weights + 12 * shape.layers * shape.width * shape.context))
