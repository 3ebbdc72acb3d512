"""The fingerprint of each file of the model's own code, if it has any: see `own_code.py`."""

FINGERPRINTS: dict[str, str] = {}
