"""Opens a bundle in LiteRT-LM."""

import litert_lm


def open_engine(folder, **options):
    litert_lm.set_min_log_severity(litert_lm.LogSeverity.ERROR)
    backend = litert_lm.Backend.CPU(thread_count=1)
    return litert_lm.Engine(str(folder / "model.litertlm"), backend, cache_dir=":memory", **options)


def printable(text):
    return "".join(c for c in text if c.isascii() and c.isprintable())
