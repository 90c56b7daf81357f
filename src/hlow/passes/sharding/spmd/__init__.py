"""The SPMD partitioner: a program of whole arrays with shardings becomes the program that every partition runs."""
