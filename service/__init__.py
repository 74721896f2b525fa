"""HTTP, the client and the command line. No arithmetic is done here."""
