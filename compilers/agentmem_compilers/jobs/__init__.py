"""How a job declares its options, and the contract by which a build is planned and run."""
