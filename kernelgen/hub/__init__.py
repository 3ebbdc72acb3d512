"""The client for the Hugging Face Hub: names, requests, errors and downloads."""
