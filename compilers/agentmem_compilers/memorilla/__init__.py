"""Documents as memory: retrieved as text, read as soft tokens by a trained module, or whichever a question needs.

More tensor axes: N documents, W encoder width, L blocks.
"""
