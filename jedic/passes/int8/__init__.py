"""INT8: measure ranges, decide what is quantized, and write that into a graph.

A tensor's *range* is the largest magnitude that INT8 holds for it: 127 times its scale.
"""
