"""`disagg doctor`: a file for each check, and the report that runs them."""
