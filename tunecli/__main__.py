"""`python -m tunecli`."""

from tunecli.cli.main import main

if __name__ == "__main__":
    main(prog_name="tunecli")
