"""The tables and figures of the FRIDA paper. `published.csv` has the F1 scores of its Tables III to VII."""
