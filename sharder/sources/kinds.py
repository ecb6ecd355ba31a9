"""What a file is, going by its name."""

KINDS = {
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".txt": "text",
    ".md": "text",
}
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz"}
SUPPORTED = f"{' '.join(KINDS)}; text formats also as .gz .zst .bz2 .xz"


def _suffix(name: str) -> str:
    return name[name.rfind(".") :].lower()


def compression(name: str) -> str | None:
    return COMPRESSIONS.get(_suffix(name))


def kind(name: str) -> str | None:
    if not compression(name):
        return KINDS.get(_suffix(name))
    inner = KINDS.get(_suffix(name[: name.rfind(".")]))
    return None if inner in ("parquet", "arrow") else inner
