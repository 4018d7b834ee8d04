"""Reads and writes objects in S3 buckets and shared folders."""
