"""`python -m hf_hybrid_spec`, the same as `hf-hybrid-spec`."""

from hf_hybrid_spec.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
