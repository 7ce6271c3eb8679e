"""The code reward: reads a row's tests, and runs a program against them in the sandbox."""
