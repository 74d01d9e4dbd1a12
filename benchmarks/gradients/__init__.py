"""The gradients suite: its workloads and its recorded results."""
