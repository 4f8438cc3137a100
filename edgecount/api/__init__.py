"""One module for each public function. They compose the lower layers; `edgecount` exports them."""
