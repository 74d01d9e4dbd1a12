"""The small suite: its workloads and its recorded results."""
