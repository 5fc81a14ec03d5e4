"""Quicker or smaller layers for frozen models."""
