"""The USB transport, from the bottom up: `context`, `transfers`, `link`, `boot`, `power` and `streams`."""
