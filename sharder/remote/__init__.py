"""Bytes that lie elsewhere: on the Hub, in a bucket, at an https address or on a mounted volume."""
