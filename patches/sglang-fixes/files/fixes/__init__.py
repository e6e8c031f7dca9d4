"""What the mends of SGLang's DFlash decoding call. Each module says what it mends."""
