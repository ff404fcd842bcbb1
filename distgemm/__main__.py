"""`python -m distgemm`."""

from distgemm.tools.cli import main

if __name__ == "__main__":
    main()
