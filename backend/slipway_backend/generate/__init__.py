"""From a prompt to its continuation: tokens, the cache, scheduling and sampling."""
