"""`run.check=true`: testing the Trainer's promises on the user's own job, before an expensive launch."""
