"""Serves a model over HTTP: a page to try prompts on, and OpenAI's images API."""
