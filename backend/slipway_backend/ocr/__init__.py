"""From the bytes of an image or a PDF to its lines of text."""
