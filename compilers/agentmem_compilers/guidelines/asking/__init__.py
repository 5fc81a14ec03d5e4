"""Having a model write advice about episodes, and checking what it wrote."""
