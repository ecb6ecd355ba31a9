"""Parquet. The footer says where each row group lies, so workers decode groups from just those bytes."""
