"""One module for each op: its public function, and its declaration with `define_operator`."""
