"""`knnmt serve`: LibreTranslate's API, endpoints for the memory, and one page."""
