"""What the black-box tests share: the harness that runs the binary, and the makers of their inputs."""
