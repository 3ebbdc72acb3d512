"""From a model's facts and a request to the specs of kernels that reproduce its modules."""
