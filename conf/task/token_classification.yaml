# A tag for each word, such as B-PER. The scores count whole entities.
_target_: ipu_core.tasks.TokenClassifier
