"""HTTP/1.1 from the socket to ASGI, in place of uvicorn's own.

That one reads bodies that nobody has asked for, and has no limits or time-outs. Here a request's
body stays with the operating system until the application wants it, so a refusal costs little.
"""
