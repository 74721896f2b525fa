from tests.fixtures import api, each_engine, each_server, engine, server  # noqa: F401
from tests.service.manual import reader  # noqa: F401
from tests.service.text_serving import folders, local, texts_server  # noqa: F401
from tests.sharing import s3, shared  # noqa: F401
