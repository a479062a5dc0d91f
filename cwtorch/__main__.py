"""`python -m cwtorch`, which is also what `torchrun -m cwtorch` starts."""

from cwtorch.cli import main

if __name__ == "__main__":
    main()
