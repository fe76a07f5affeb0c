"""`python -m translution`, which is also how torchrun starts the command line."""

from translution.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
