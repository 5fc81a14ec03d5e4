"""The methods that compile memories, and the agent that uses them.

Tensor axes throughout: B batch, T tokens, D model width, V vocabulary, H heads, E head width, K top tokens kept,
S memory slots, M memory width.
"""
