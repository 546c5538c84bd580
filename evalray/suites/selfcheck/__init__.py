"""SelfCheckGPT (Manakul et al., 2023): sentences that other answers disagree with are suspect."""
