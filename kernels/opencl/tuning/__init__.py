"""Which tiles a device uses: the candidates, their self-test, and the search for the best."""
