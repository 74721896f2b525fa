from gemmserve.engine.api.infer import Infer as Infer
