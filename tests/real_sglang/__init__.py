"""The plug-in in real SGLang."""
