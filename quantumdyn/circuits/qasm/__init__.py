"""OpenQASM 2, and the static part of OpenQASM 3. The parser is imported on first use."""
