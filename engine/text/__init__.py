"""Text models: what they promise, how texts become tokens, and how results are finished."""
