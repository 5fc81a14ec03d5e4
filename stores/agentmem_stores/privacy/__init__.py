"""Keeping secrets and personal values out of what is stored or learned."""
