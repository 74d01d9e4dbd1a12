"""The moe suite: its workloads and its recorded results."""
