"""One small contract, and a file or a folder for each back end that fulfils it."""
