"""`experiment`: measures one change against a baseline, by a worksheet written beforehand."""
