"""Run ngramd in SGLang, as a plug-in that replaces the NGRAM worker."""
