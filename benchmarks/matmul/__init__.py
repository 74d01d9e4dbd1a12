"""The matmul suite: its workloads and its recorded results."""
