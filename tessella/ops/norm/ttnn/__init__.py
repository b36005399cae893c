"""Tenstorrent's own norm: its bits, its layouts, its programs and its call.

Whole page rows go to cores, and one too wide for L1 is read again for each statistic. A sharded x
is reduced where it lies, and the partial results are combined.
"""
