"""The small models that read text, and cutting documents to fit them."""
