"""One file for each verb. The Python interface is these functions."""
