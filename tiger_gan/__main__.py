"""`python -m tiger_gan` is the `tiger` command, in the form that `torchrun -m` and `deepspeed --module` take."""

from .pipeline.cli import main

if __name__ == "__main__":
    main()
