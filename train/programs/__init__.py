"""What a job can run beside plain training. The bundler joins chain, benchmark or finetune with any trainer."""
