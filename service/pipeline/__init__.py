"""One request, whatever carried it: admit, decode, run, encode, count."""
