"""`python -m meshwright`, as torchrun starts it."""

from meshwright.cli import main

if __name__ == "__main__":
    main()
