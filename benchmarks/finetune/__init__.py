"""The fine-tuning suite: its workload and its recorded results."""
