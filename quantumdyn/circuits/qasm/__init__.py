"""Reading and writing OpenQASM 2 and 3. The parser is imported on first use.

`source` cuts the text into statements, `parsing` makes their trees, and `program` hands them to
`interpreter`. All classical computation is done while reading: `values` and `arithmetic` hold a
number that depends on measurements as Boolean functions of their outcomes (`decisions`), and
`recording` turns those into the tests on bits that a `Circuit` has.
"""
