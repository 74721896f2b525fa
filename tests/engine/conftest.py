from tests.fixtures import api, each_engine, each_server, engine, server  # noqa: F401
