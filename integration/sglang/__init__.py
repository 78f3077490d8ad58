"""The SGLang plug-in."""
