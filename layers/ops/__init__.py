"""One folder for each op: its public function, its reference and a file per backend."""
