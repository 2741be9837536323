"""What telecine's code inside vLLM's worker tells the server through vLLM's own outputs."""

# The rank given to a token that telecine's kernel picked. It never ranks the whole vocabulary,
# and vLLM's own ranks start at 1.
UNRANKED = -1
