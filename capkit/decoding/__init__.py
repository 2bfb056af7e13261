"""One cached step of beam search, or of sampling. `capkit.runtime.search` repeats it."""

# The log-probability of what must not be chosen. It is finite, since TopK on a GPU may mishandle infinities.
IMPOSSIBLE = -1e9
