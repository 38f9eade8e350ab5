"""Model-independent utilities: threads, progress, validation, formatting and regexes."""
