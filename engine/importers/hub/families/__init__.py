"""One file for each architecture. To add one, write its file and name it here."""

from gemmserve.engine.importers.hub.families import (
    bert,
    dinov2,
    distilbert,
    modernbert,
    mpnet,
    resnet,
    roberta,
    vit,
)

# By the `model_type` of config.json.
FAMILIES = {
    "bert": bert.FAMILY,
    "distilbert": distilbert.FAMILY,
    "roberta": roberta.FAMILY,
    "xlm-roberta": roberta.FAMILY,
    "mpnet": mpnet.FAMILY,
    "modernbert": modernbert.FAMILY,
}
IMAGE_FAMILIES = {"resnet": resnet.FAMILY, "vit": vit.FAMILY, "dinov2": dinov2.FAMILY}
