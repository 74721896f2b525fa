"""The entry point of the `gemmserve` command."""

import gc


def main() -> None:
    gc.set_threshold(20_000)  # by default, a fifth of the imports' time goes to collections
    from gemmserve.service import cli

    cli.main()


if __name__ == "__main__":
    main()
