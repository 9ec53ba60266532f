"""The adapters that come with Slipway. Defaults are those of `transformers`."""
