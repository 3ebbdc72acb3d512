"""`push`: putting a checked build on the Hub without breaking the version that is there."""
