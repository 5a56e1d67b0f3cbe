"""The names under which a policy of `jax.checkpoint` can keep what is slow to work out again."""

SELECTION = "dsa_selection"
ATTENTION = "dsa_attention"
