"""The fused suite: its workloads and its recorded results."""
