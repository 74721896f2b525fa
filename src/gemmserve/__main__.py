"""The entry point of the `gemmserve` command."""

import gc


def main() -> None:
    gc.set_threshold(20_000)  # by default, a fifth of the imports' time goes to collections
    try:
        from gemmserve.service import cli

        cli.main()
    except KeyboardInterrupt:  # which Typer deals with only once the imports are done
        raise SystemExit(130) from None


if __name__ == "__main__":
    main()
