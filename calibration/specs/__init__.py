"""What is modelled: GPUs, models, precisions, engines and the deployment."""
