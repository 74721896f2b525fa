"""`Engine`, `Function`, weights and models, as users see them."""
