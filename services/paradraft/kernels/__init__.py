"""The arithmetic that the verifier and the drafter share, behind one `Backend` contract."""
