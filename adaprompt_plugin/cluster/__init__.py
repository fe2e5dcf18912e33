"""Work in several processes: the ranks of a launcher, and the jobs of Slurm."""
