"""Any plain causal model that transformers has, run by its own module over our paged attention."""
