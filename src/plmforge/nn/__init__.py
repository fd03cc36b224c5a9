"""The padding-free transformer. It knows nothing of files, labels or losses."""
