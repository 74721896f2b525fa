"""From a request's form to a plan, and the program that the plan runs."""
