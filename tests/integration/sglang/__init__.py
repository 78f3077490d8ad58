"""The SGLang plug-in, under a stand-in scheduler."""
