"""The HTML report on the pipeline's performance on a bag."""
