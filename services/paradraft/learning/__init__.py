"""The folder of `--learn`, which verifiers record into and the trainer and the gateway share."""
