"""A language model and its KV blocks, as the verifier and a drafter both run one."""
