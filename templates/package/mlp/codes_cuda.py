"""The number of each activation in the `Activation` enum of csrc/activation.cuh."""

ACTIVATION_CODES = {
    None: 0,
    "silu": 1,
    "gelu": 2,
    "gelu_tanh": 3,
    "quick_gelu": 4,
    "relu": 5,
    "relu2": 6,
}
