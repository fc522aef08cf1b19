"""Exports published text models. Only the modules in here import transformers."""

TASKS = ("embed", "rerank", "classify", "generate")
INSTALL_CURE = 'Install torchrig with its text extra: pip install "./python[text]".'
