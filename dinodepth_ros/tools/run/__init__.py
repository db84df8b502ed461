"""`dinodepth run`: a bag through the pipeline."""
