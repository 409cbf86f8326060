"""libFuzzer on our own parsers and on what lies behind them. See docs/fuzzing.md."""
