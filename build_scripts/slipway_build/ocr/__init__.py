"""PP-OCR at build time."""
