"""What every layer needs: arrays in and out, checks, specs, threads and memory."""
