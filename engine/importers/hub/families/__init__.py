"""One file for each architecture. To add one, write its file and name it here."""

from gemmserve.engine.importers.hub.families import bert, distilbert, modernbert, mpnet, roberta

# By the `model_type` of config.json.
FAMILIES = {
    "bert": bert.FAMILY,
    "distilbert": distilbert.FAMILY,
    "roberta": roberta.FAMILY,
    "xlm-roberta": roberta.FAMILY,
    "mpnet": mpnet.FAMILY,
    "modernbert": modernbert.FAMILY,
}
