"""The lightning indexer: scores every visible key for every query, and keeps the best."""
