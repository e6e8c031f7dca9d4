"""Names that several codemods write into SGLang's code."""

PACKAGE = "sglang.srt.speculative.fixes"
