"""From the steps of a program to the launches that run them."""
