"""Exports published text models. Only the modules in here import transformers."""

TASKS = ("embed", "rerank", "classify", "generate")
INSTALL_CURE = 'Install it: pip install "transformers>=5,<6" "sentence-transformers>=6,<7".'
