"""`jedic compare`: how far two models or bundles agree, and the layer where they diverge."""
