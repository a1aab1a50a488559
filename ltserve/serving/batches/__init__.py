"""The Batch API: files of requests that are answered in the background, each line once."""
