from gemmserve.engine.importers.sources import ModelSource as ModelSource
from gemmserve.engine.importers.sources import model_bytes as model_bytes
